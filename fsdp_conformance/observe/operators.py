"""Watches which operators PyTorch dispatches, and on which devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True)
class DispatchedOperator:
    name: str  # as in "aten::convolution"
    #: (device type, shape) of each tensor.
    inputs: tuple[tuple[str, tuple[int, ...]], ...]
    outputs: tuple[tuple[str, tuple[int, ...]], ...]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[DispatchedOperator] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = _described((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self.operations.append(DispatchedOperator(func._schema.name, inputs, _described(result)))
        return result


def _described(value: Any) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((t.device.type, tuple(t.shape)) for t in tree_leaves(value) if isinstance(t, Tensor))


@contextmanager
def record_operators() -> Iterator[list[DispatchedOperator]]:
    """Yields a list of the operators that PyTorch dispatches inside the block."""
    recorder = _Recorder()
    with recorder:
        yield recorder.operations
