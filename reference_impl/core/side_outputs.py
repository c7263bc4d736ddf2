"""Lets a unit's backward begin at any of its layers, for a loss on a tensor that it has not returned."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn


class _Watchers(threading.local):
    def __init__(self) -> None:
        #: One for each call of a unit that is running, the innermost last.
        self.stack: list[Callable[[Any], object]] = []


watchers = _Watchers()


def report_outputs_of(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        if layer._parameters and _report not in layer._forward_hooks.values():
            layer.register_forward_hook(_report)


def _report(layer: nn.Module, args: Any, output: Any) -> None:
    """It holds no state, so that a layer can still be copied. Compiled code has one node for all layers."""
    if not torch.compiler.is_compiling() and watchers.stack:
        watchers.stack[-1](output)
