"""Whether two strided views of one allocation share a byte."""

import functools
from typing import Any

Region = tuple[int, ...]
"""In bytes: the offset, the length of an unbroken run, then count and stride for each outer dimension."""


def overlap(first: Region, second: Region) -> bool:
    if first[0] >= _end(second) or second[0] >= _end(first):
        return False
    return len(first) == len(second) == 2 or _runs_overlap(first, second)


def _outer_dimensions(region: Region) -> list[tuple[int, int]]:
    return list(zip(region[2::2], region[3::2], strict=True))


def _end(region: Region) -> int:
    return region[0] + region[1] + sum((count - 1) * stride for count, stride in _outer_dimensions(region))


def _run_starts(region: Region) -> Any:
    import numpy as np

    starts = np.array([region[0]])
    for count, stride in _outer_dimensions(region):
        starts = np.add.outer(np.arange(count) * stride, starts).ravel()
    return np.sort(starts)


@functools.lru_cache(maxsize=4096)
def _runs_overlap(first: Region, second: Region) -> bool:
    ours, theirs = _run_starts(first), _run_starts(second)
    begun_before_our_end = theirs.searchsorted(ours + first[1], side="left")
    ended_by_our_start = theirs.searchsorted(ours - second[1], side="right")
    return bool((begun_before_our_end > ended_by_our_start).any())
