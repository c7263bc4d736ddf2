"""Where CUDA's live allocations were made, from the history that its allocator can keep."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fsdp_conformance.devices.hooks import Allocations
from fsdp_conformance.sim.source_lines import is_plumbing

_MOST_EVENTS = 1_000_000


@contextmanager
def recorded_history() -> Iterator[Allocations]:
    def allocations(at_peak: bool) -> list[tuple[int, str]]:
        events = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
        return replay(events, at_peak)

    torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=_MOST_EVENTS)
    try:
        yield allocations
    finally:
        torch.cuda.memory._record_memory_history(None)


def replay(events: Sequence[Mapping[str, Any]], at_peak: bool) -> list[tuple[int, str]]:
    """What is live after `events`, or at their highest point."""
    live: dict[int, Mapping[str, Any]] = {}
    highest, held, peak = live, 0, 0
    for event in events:
        if event["action"] == "alloc":
            live[event["addr"]], held = event, held + event["size"]
        elif event["action"] == "free_requested" and event["addr"] in live:
            held -= live.pop(event["addr"])["size"]
        if held > peak:
            highest, peak = dict(live), held
    return [(event["size"], _origin(event)) for event in (highest if at_peak else live).values()]


def _origin(event: Mapping[str, Any]) -> str:
    for frame in event.get("frames", ()):
        if not is_plumbing(frame["filename"]):
            return f"{frame['filename']}:{frame['line']} in {frame['name']}"
    return "the backward pass"
