"""Measures device memory after each step, and looks for the script's variable that grows with it."""

import gc
import inspect
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType

import torch

from fsdp_conformance.script.rank import lines
from fsdp_conformance.script.records import Memory


class Growth:
    def __init__(self, device: str) -> None:
        self._device = device
        self._last: Memory | None = None
        self._lengths: dict[tuple[CodeType, str], int] = {}

    def measure(self) -> Memory | None:
        if self._device == "cpu":
            return None
        gc.collect()
        statistics = torch.accelerator.memory_stats()
        memory = Memory(statistics["allocated_bytes.all.current"], statistics["allocation.all.current"])
        last, self._last = self._last, memory
        if last is None or memory.nbytes <= last.nbytes or memory.allocations <= last.allocations:
            return memory
        # Only now, because looking at a frame's variables keeps them alive for a while.
        earlier, found = self._lengths, dict(_containers())
        self._lengths = {key: len(value) for key, value in found.items()}
        for (code, name), value in found.items():
            if len(value) > earlier.get((code, name), len(value)) and self._holds_device_tensors(value):
                return Memory(memory.nbytes, memory.allocations, f"`{name}`", _line_that_adds(code, name))
        return memory

    def _holds_device_tensors(self, container: list[object]) -> bool:
        leaves = torch.utils._pytree.tree_leaves(container[-3:])
        return any(isinstance(leaf, torch.Tensor) and leaf.device.type == self._device for leaf in leaves)


def _containers() -> Iterator[tuple[tuple[CodeType, str], list[object]]]:
    for frame in lines.script_frames():
        variables = {**frame.f_globals, **frame.f_locals}
        attributes = getattr(variables.get("self"), "__dict__", {})
        variables |= {f"self.{name}": value for name, value in attributes.items()}
        for name, value in variables.items():
            if issubclass(type(value), list | deque | dict) and not name.startswith("__"):
                yield (frame.f_code, name), list(value.values() if isinstance(value, dict) else value)


def _line_that_adds(code: CodeType, name: str) -> str:
    adds = re.compile(rf"(?<![\w.]){re.escape(name)}\s*(\.(append|extend|insert)|\+=|\[.*\]\s*=[^=])")
    with suppress(OSError):
        source, _ = inspect.findsource(code)
        numbers = [number for number, text in enumerate(source, 1) if adds.search(text)]
        for number in sorted(numbers, key=lambda number: number < code.co_firstlineno):
            return f"{lines.shorten(code.co_filename)}:{number}"
    return ""
