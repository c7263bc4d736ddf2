"""Finds the Python line that launches an operation. The device calls this for each one while it traces."""

import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SIM = os.path.dirname(__file__) + os.sep
_HARNESS_OBSERVERS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "observe", "")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_ENGINES_IN_TORCH = tuple(
    os.path.join(_TORCH, *folder.split("/"), "")
    for folder in ("distributed/fsdp", "distributed/_composable", "distributed/algorithms", "nn/parallel")
)

_Site = tuple[CodeType, int] | str


@functools.cache
def is_plumbing(path: str) -> bool:
    """Code that only passes a call on, and so says nothing about who made it."""
    if path.startswith(_ENGINES_IN_TORCH):
        return False
    is_standard = path.startswith(_STANDARD_LIBRARY) and "site-packages" not in path
    is_decorator = os.path.basename(path) == "typing_extensions.py"  # its `deprecated` wraps collectives
    return is_standard or is_decorator or path.startswith((_TORCH, _SIM, _HARNESS_OBSERVERS, "<frozen"))


def _site_of(innermost: FrameType | None) -> _Site:
    frame = innermost
    while frame is not None:
        if not is_plumbing(frame.f_code.co_filename):
            return frame.f_code, frame.f_lineno
        frame = frame.f_back
    # The autograd engine's threads run no Python code but hooks.
    if (node := torch._C._current_autograd_node()) is not None:
        return f"{node.name()} in the backward pass"
    return "a thread outside Python" if innermost is None else (innermost.f_code, innermost.f_lineno)


class SourceLines:
    """Numbers the lines, so that the trace holds one integer for each launch."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._numbers: dict[tuple[_Site, int], int] = {}
        self._counter = itertools.count()
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int64)(self._number_of_current_line)

    @property
    def callback_address(self) -> int:
        """A C function that returns the current line's number. It lives as long as this object."""
        return ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    def descriptions(self) -> dict[int, str]:
        return {number: _describe(site) for (site, _), number in self._numbers.items()}

    def moments(self) -> dict[int, int]:
        return {number: moment for (_, moment), number in self._numbers.items()}

    def _number_of_current_line(self) -> int:
        return self._numbers.setdefault(
            (_site_of(sys._getframe().f_back), self._clock()), next(self._counter)
        )


def _describe(site: _Site) -> str:
    if isinstance(site, str):
        return site
    code, line = site
    return f"{code.co_filename}:{line} in {code.co_name}"
