"""FSDP1, with the option types that programs import from this module."""

from ..fsdp1.wrapper import FullyShardedDataParallel as FullyShardedDataParallel
from .api import *  # noqa: F403
