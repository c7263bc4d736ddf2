"""Measures device memory after each step, and looks for the script's variable that grows with it."""

import gc
import inspect
import re
import sys
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from types import CodeType

import torch

from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.records import Memory

_ADDS = r"{0}\s*(\.(append|extend|insert)|\+=|\[.*\]\s*=[^=])"
_SHRINKS = r"len\({0}\)\s*[<>]|{0}\.(pop\w*|clear|remove)\(|\bdel\s+{0}\[|{0}\[[^]]*:[^]]*\]\s*=[^=]"
_ASSIGNS = r"^[\w\s,.]*{0}\b[\w\s,.]*(:[^=]*)?=[^=]"


class Growth:
    def __init__(self, device: str) -> None:
        self._device = device
        self._last: Memory | None = None
        self._lengths: dict[tuple[CodeType, str], int] = {}

    def measure(self, step: int) -> Memory | None:
        if self._device == "cpu":
            return None
        gc.collect()
        statistics = torch.accelerator.memory_stats()
        memory = Memory(step, statistics["allocated_bytes.all.current"], statistics["allocation.all.current"])
        last, self._last = self._last, memory
        if last is None or memory.nbytes <= last.nbytes or memory.allocations <= last.allocations:
            return memory
        # Only now, because looking at a frame's variables keeps them alive for a while.
        earlier, found = self._lengths, dict(_containers())
        self._lengths = {key: len(value) for key, value in found.items()}
        grown = [
            (getattr(value, "maxlen", None) is not None, code, name)
            for (code, name), value in found.items()
            if len(value) > earlier.get((code, name), len(value)) and self._holds_device_tensors(value)
        ]
        if not grown:
            return replace(memory, is_bounded=self._a_queue_is_filling())
        is_bounded, code, name = min(grown, key=lambda each: each[0])
        adding, shrinking = (_lines_with(code, name, pattern) for pattern in (_ADDS, _SHRINKS))
        line = adding[0] if adding else ""
        # The line that makes it counts as one that empties it.
        may_shrink = bool(shrinking) or len(_lines_with(code, name, _ASSIGNS)) > 1
        return replace(memory, holder=f"`{name}`", line=line, is_bounded=is_bounded, may_shrink=may_shrink)

    def _a_queue_is_filling(self) -> bool:
        queues = (each for each in gc.get_objects() if issubclass(type(each), deque))
        return any(len(each) < (each.maxlen or 0) and self._holds_device_tensors(each) for each in queues)

    def _holds_device_tensors(self, container: Collection[object]) -> bool:
        members = container.values() if isinstance(container, dict) else container
        leaves = torch.utils._pytree.tree_leaves(list(members)[-3:])
        return any(isinstance(leaf, torch.Tensor) and leaf.device.type == self._device for leaf in leaves)


def _containers() -> Iterator[tuple[tuple[CodeType, str], Collection[object]]]:
    for frame in lines.script_frames():
        variables = {**frame.f_globals, **frame.f_locals}
        variables |= {
            f"{name}.{attribute}": value
            for name, owner in variables.items()
            if name == "self" or _is_users_object(owner)
            for attribute, value in getattr(owner, "__dict__", {}).items()
        }
        for name, value in variables.items():
            if issubclass(type(value), list | deque | dict) and not name.startswith("__"):
                yield (frame.f_code, name), value


def _is_users_object(value: object) -> bool:
    homes = (getattr(sys.modules.get(kind.__module__), "__file__", None) for kind in type(value).__mro__)
    return any(home and lines.is_users_own(home) for home in homes)


def _lines_with(code: CodeType, name: str, deed: str) -> list[str]:
    """Those of `code` first, then the rest of its file. An attribute may go by any owner there."""
    _, dot, attribute = name.rpartition(".")
    pattern = re.compile(deed.format((r"\w+\." if dot else r"(?<![\w.])") + re.escape(attribute)))
    try:
        source, _ = inspect.findsource(code)
    except OSError:
        return []
    numbers = [number for number, text in enumerate(source, 1) if pattern.search(text)]
    numbers.sort(key=lambda number: number < code.co_firstlineno)
    return [f"{lines.shorten(code.co_filename)}:{number}" for number in numbers]
