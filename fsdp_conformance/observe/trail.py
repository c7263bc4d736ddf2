"""Follows the engine line by line, to name the functions that it ran just before an exception."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

import torch

from fsdp_conformance.observe.writers import MOST_FUNCTIONS, is_engine

_ATTRIBUTE = "__fsdp_trail__"


@contextmanager
def leaving_a_trail(case_file: str) -> Iterator[None]:
    """It is slow, so it is for a second run of a case that has failed."""
    is_followed = cache(partial(is_engine, case_file=case_file))
    #: The last line of each function, the latest function last.
    lines: dict[tuple[str, str], int] = {}

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        function = frame.f_code.co_filename, frame.f_code.co_name
        if event == "line":
            lines.pop(function, None)
            lines[function] = frame.f_lineno
        elif event == "exception":  # It is sent again for each frame that the exception leaves.
            earlier = [each for each in reversed(lines) if each != function][: MOST_FUNCTIONS - 1]
            trail = [f"{file}:{lines[file, name]} in {name}" for file, name in earlier]
            vars(argument[1]).setdefault(_ATTRIBUTE, trail)
        return on_event

    def on_call(frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        is_written_out = "<" not in (code.co_name[:1], code.co_filename[:1])
        return on_event if is_written_out and is_followed(code.co_filename) else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        # A trace does not reach the thread in which autograd would run a device's backward.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        sys.settrace(previous)


def trail_of(error: BaseException) -> tuple[str, ...]:
    """As "path:line in function", the latest first. Empty for one raised outside `leaving_a_trail`."""
    return tuple(vars(error).get(_ATTRIBUTE, ()))
