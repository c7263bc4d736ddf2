"""Samples the stacks of running threads without disturbing them.

A reference to a frame keeps its tensors alive, and would spoil a measurement of memory if its thread went on
in the meantime. `faulthandler` holds none, but crashes on a thread that is just entering Python, as a
backend's threads do all the time.
"""

import gc
import sys
from functools import partial
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter
from traceback import FrameSummary
from typing import Any

_PLACE = attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")


def sample_stacks() -> dict[int, list[FrameSummary]]:
    """By thread id, outermost frame first."""
    was_collecting = gc.isenabled()
    gc.disable()  # A finalizer could give up the GIL.
    try:
        places = _places_at_once()
    finally:
        if was_collecting:
            gc.enable()
    return {
        thread: [FrameSummary(*place, lookup_line=False) for place in reversed(stack)]
        for thread, stack in places.items()
    }


def _places_at_once() -> dict[int, list[tuple[str, int, str]]]:
    """These iterators are lazy and in C, so `dict` takes and drops all frames in one hold of the GIL."""
    pairs: Any = chain.from_iterable(map(dict.items, starmap(sys._current_frames, [()])))
    in_turn: Any = chain.from_iterable(pairs)  # a thread's id, its frame, the next id, ...
    steps = map(chain, map(repeat, in_turn, repeat(1)), repeat(repeat("f_back")))
    stacks: Any = map(partial(takewhile, bool), map(accumulate, steps, repeat(getattr)))
    return dict(zip(in_turn, map(list, map(partial(map, _PLACE), stacks)), strict=False))
