"""Traces the device for a while, and checks the trace for races."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from fsdp_conformance.sim.happens_before import find_races
from fsdp_conformance.sim.installation import native_ops
from fsdp_conformance.sim.races import RaceReport

# These hand a tensor's bytes to Python without calling an operator. The last is how torch.save begins.
_DIRECT_READS = ("tolist", "numpy", "__reduce_ex__")


@contextmanager
def record_races(clock: Callable[[], int] = int) -> Iterator[RaceReport]:
    """Trace all threads of this process. The report is filled in on exit.

    `clock` may count steps, for example. A race is then reported once for each step in which it happens.
    """
    ops = native_ops()
    from fsdp_conformance.sim.source_lines import SourceLines

    report, lines = RaceReport(), SourceLines(clock)
    ops.start_trace(lines.callback_address)
    try:
        with _direct_reads_traced():
            yield report
    finally:
        found = find_races(json.loads(ops.stop_trace()), lines.descriptions(), lines.moments())
        report.races, report.accesses, report.streams = found.races, found.accesses, found.streams


def _direct_reads_traced() -> AbstractContextManager[object]:
    from unittest import mock

    import torch

    traced: dict[str, Any] = {
        name: _traced_as_read(getattr(torch.Tensor, name), f"Tensor.{name}") for name in _DIRECT_READS
    }
    return mock.patch.multiple(torch.Tensor, **traced)


def _traced_as_read(method: Callable[..., Any], op: str) -> Callable[..., Any]:
    import torch

    @functools.wraps(method)
    def traced(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if tensor.is_cpu and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
                torch.ops.sim.trace_host_read(tensor, op)
        return method(tensor, *args, **kwargs)

    return traced
