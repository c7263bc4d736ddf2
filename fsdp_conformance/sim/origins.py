"""Which Python line made each of the device's live allocations."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fsdp_conformance.sim.installation import native_ops


@contextmanager
def track_origins() -> Iterator[Callable[[bool], list[tuple[int, str]]]]:
    """Yields a function that lists the bytes and the line of what was allocated in here and is live.

    Given `True`, it lists what was live when the most was, since the peak was last reset.
    """
    ops = native_ops()
    from fsdp_conformance.sim.source_lines import SourceLines

    lines = SourceLines(int)

    def allocations(at_peak: bool) -> list[tuple[int, str]]:
        blocks, sources = json.loads(ops.describe_origins(at_peak)), lines.descriptions()
        return [(size, sources[line]) for size, line in blocks]

    ops.track_origins(lines.callback_address)
    try:
        yield allocations
    finally:
        ops.track_origins(0)
