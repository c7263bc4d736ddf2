"""Imported by startup.pth in every Python process that starts inside one of `check`'s runs."""

import os

from fsdp_conformance.check.launch import hand_over
from fsdp_conformance.sandbox.interpreter import impose_inherited

impose_inherited()
if hand_over.VARIABLE in os.environ:
    hand_over.watch_for_launch()
