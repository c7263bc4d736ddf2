"""Which calls reached the device's own kernels."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fsdp_conformance.sim.installation import native_ops

Shape = tuple[int, ...]


@dataclass(frozen=True)
class KernelCall:
    op: str
    """The operator without its overload, such as "aten::convolution"."""
    inputs: tuple[Shape, ...]
    """The shapes of the tensors among the arguments, in order."""
    outputs: tuple[Shape, ...]


@dataclass
class KernelCounts:
    calls: list[KernelCall] = field(default_factory=list)

    @property
    def counts(self) -> Counter[str]:
        return Counter(call.op for call in self.calls)

    def calls_of(self, op: str) -> list[KernelCall]:
        return [call for call in self.calls if call.op == op]


@contextmanager
def count_kernels() -> Iterator[KernelCounts]:
    """Log the kernels of all threads. The result is filled in on exit. Views and collectives are left out."""
    ops = native_ops()
    result = KernelCounts()
    ops.start_counting()
    try:
        yield result
    finally:
        result.calls = [
            KernelCall(op, tuple(map(tuple, inputs)), tuple(map(tuple, outputs)))
            for op, inputs, outputs in json.loads(ops.stop_counting())
        ]
