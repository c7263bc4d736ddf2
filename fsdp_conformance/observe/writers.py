"""Follows data from tensor to tensor, to name the lines of the engine that a wrong one came through."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdp_conformance.imports.locations import PACKAGE, SUITES
from fsdp_conformance.sim.source_lines import is_plumbing

#: The adapter's methods that only read for the harness. Every tensor that is compared comes through one.
_READS = ("full_state", "full_grads", "full_optimizer_state")
MOST_FUNCTIONS = 5
#: By function of the engine: when it last wrote the data, and on which line.
_History = dict[tuple[str, str], tuple[int, int]]
_active: list["_Tracker"] = []


def is_engine(file: str, case_file: str) -> bool:
    return not (is_plumbing(file) or file == case_file or file.startswith((f"{PACKAGE}/", f"{SUITES}/")))


@contextmanager
def tracking_writers(case_file: str) -> Iterator[None]:
    """It is slow, so it is for a second run of a case that has failed."""
    _active.append(tracker := _Tracker(case_file))
    try:
        with tracker:
            yield
    finally:
        _active.pop()


def writers_of(tensor: Tensor) -> list[str]:
    """As "path:line in function", the latest first. Empty outside `tracking_writers`."""
    history = _active[-1].histories.get(_storage(tensor), {}) if _active else {}
    latest = sorted(history, key=history.__getitem__, reverse=True)[:MOST_FUNCTIONS]
    return [f"{file}:{history[file, name][1]} in {name}" for file, name in latest]


def _storage(value: Any) -> int | None:
    tensor = getattr(value, "_local_tensor", value)
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage()._cdata if is_plain else None


def _storages(values: Any) -> set[int | None]:
    return set(map(_storage, tree_leaves(values))) - {None}


class _Tracker(TorchDispatchMode):
    def __init__(self, case_file: str) -> None:
        super().__init__()
        self.histories: dict[int | None, _History] = {}
        self._case_file, self._clock = case_file, itertools.count()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        schema = func._schema
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | (kwargs or {})
        changed = [given.get(each.name) for each in schema.arguments if each.is_write]
        if schema.name.startswith("c10d::"):  # Their schemas do not say that they write.
            changed = args[:1]
        sources = _storages(given)
        written = _storages(changed) | (_storages(result) - sources)
        if written:
            history: _History = {}
            for key, entry in itertools.chain(*(self.histories.get(each, {}).items() for each in sources)):
                history[key] = max(entry, history.get(key, entry))
            if frame := self._engine_frame():
                history[frame.f_code.co_filename, frame.f_code.co_name] = next(self._clock), frame.f_lineno
            self.histories |= dict.fromkeys(written, history)
        return result

    def _engine_frame(self) -> FrameType | None:
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_name in _READS and frame.f_code.co_varnames[:1] == ("self",):
                return None
            is_comprehension = frame.f_code.co_name.endswith(("comp>", "<genexpr>"))
            frames += [] if is_comprehension or is_plumbing(frame.f_code.co_filename) else [frame]
            frame = frame.f_back
        return frames[0] if frames and is_engine(frames[0].f_code.co_filename, self._case_file) else None
