"""Lets the shadow see the files as the script's own run found them, and keeps its writes to itself.

The script's own run writes for real, and first notes what it is about to change. The shadow's writes, and
those notes, live in a layer in the scratch folder that mirrors absolute paths.
"""

import builtins
import functools
import importlib
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_DATASETS_CACHE", "HF_HUB_CACHE")
_READERS = ("stat", "lstat", "access", "readlink")
_WRITERS = ("mkdir", "chmod", "utime", "truncate")
_REMOVERS = ("remove", "unlink", "rmdir")
#: Events of the interpreter's audit hooks, and the positions of the paths that they change.
_EVENTS = {"os.mkdir": (0,), "os.remove": (0,), "os.rmdir": (0,), "os.rename": (0, 1), "os.truncate": (0,)}
_EVENTS |= {"shutil.rmtree": (0,), "os.symlink": (1,), "os.link": (1,)}


class Layer:
    def __init__(self, scratch: Path) -> None:
        # Libraries fill their caches from native code, and may as well share them between the runs.
        caches = [os.path.expanduser("~/.cache"), *filter(None, map(os.getenv, _CACHE_VARIABLES))]
        self._exempt = (
            str(scratch),
            "/dev/",
            "/proc/",
            "/sys/",
            *(os.path.join(each, "") for each in caches),
        )
        #: What stands in for a path, and a mark for each path that is to be looked up only there.
        self._files, self._marks = str(scratch / "files"), str(scratch / "marks")
        self._state = threading.local()

    def note_changes(self) -> None:
        """For the script's own run."""
        sys.addaudithook(self._auditing(lambda path: self._cover(path, keep_contents=True)))
        for owner, name, position in _native_writers():
            self._patch(owner, name, {position: self._noted})

    def divert(self) -> None:
        """For the shadow."""
        sys.dont_write_bytecode = True
        for owner in (builtins, io):
            self._patch(owner, "open", {0: self._for_open})
        self._patch(os, "open", {0: self._for_descriptor})
        for name in _READERS:
            self._patch(os, name, {0: self._for_reading})
        for name in (*_WRITERS, *_REMOVERS):
            self._patch(os, name, {0: self._for_writing})
        for name in ("rename", "replace"):
            self._patch(os, name, {0: self._for_writing, 1: self._for_writing})
        for name in ("symlink", "link"):
            self._patch(os, name, {1: self._for_writing})
        self._patch(shutil, "rmtree", {0: self._for_writing})
        for owner, name, position in _native_writers():
            self._patch(owner, name, {position: self._for_writing})
        self._merge_listings()
        sys.addaudithook(self._auditing(_refuse))

    @contextmanager
    def _unpatched(self) -> Iterator[None]:
        self._state.is_busy = True
        try:
            yield
        finally:
            self._state.is_busy = False

    def _users_path(self, path: object) -> str | None:
        """Absolute; `None` for what is no path, is no file of the user's, or is ours to handle."""
        if getattr(self._state, "is_busy", False) or not isinstance(path, str | bytes | os.PathLike):
            return None
        absolute = os.path.abspath(os.fsdecode(path))
        return None if absolute.startswith(self._exempt) or "__pycache__" in absolute else absolute

    def _auditing(self, act: Callable[[str], object]) -> Callable[[str, tuple[Any, ...]], None]:
        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event == "open":
                paths = [args[0]] if args[2] & _WRITE_FLAGS else []
            elif event in _EVENTS and args[-1] in (None, -1):  # not relative to a folder's descriptor
                paths = [args[position] for position in _EVENTS[event]]
            else:
                return
            for path in filter(None, map(self._users_path, paths)):
                with self._unpatched():
                    act(path)

        return hook

    def _patch(self, owner: Any, name: str, places: dict[int, Callable[..., str]]) -> None:
        original = getattr(owner, name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            changed = list(args)
            if not any(key.endswith("dir_fd") and value is not None for key, value in kwargs.items()):
                for position, place in places.items():
                    if position < len(args) and (path := self._users_path(args[position])):
                        with self._unpatched():
                            new = place(path, *args[1:], **kwargs)
                        changed[position] = args[position] if new == path else new
            return original(*changed, **kwargs)

        setattr(owner, name, functools.wraps(original, updated=())(patched))

    def _is_covered(self, path: str) -> bool:
        while path != os.sep:
            if os.path.exists(self._mark_of(path)):
                return True
            path = os.path.dirname(path)
        return False

    def _mark_of(self, path: str) -> str:
        return os.path.join(self._marks + path, ".covered")

    def _cover(self, path: str, *, keep_contents: bool) -> None:
        """From now on the layer speaks for `path`, and starts with what is there."""
        if self._is_covered(path):
            return
        with suppress(OSError):  # another rank is doing the same, or the user's own call is about to fail
            if os.path.isdir(os.path.dirname(path)):
                os.makedirs(self._files + os.path.dirname(path), exist_ok=True)
            if os.path.isdir(path):
                return  # its files are covered one by one
            if keep_contents and os.path.isfile(path):
                shutil.copy2(path, self._files + path)
            os.makedirs(self._marks + path, exist_ok=True)
            Path(self._mark_of(path)).touch()

    def _noted(self, path: str, *_: Any, **__: Any) -> str:
        self._cover(path, keep_contents=True)
        return path

    def _for_reading(self, path: str, *_: Any, **__: Any) -> str:
        return self._files + path if self._is_covered(path) else path

    def _for_writing(self, path: str, *_: Any, **__: Any) -> str:
        self._cover(path, keep_contents=True)
        if not self._is_covered(path) and os.path.isdir(path):
            os.makedirs(self._files + path, exist_ok=True)
        return self._files + path

    def _for_open(self, path: str, mode: str = "r", *_: Any, **__: Any) -> str:
        return self._for_writing(path) if set(mode) & set("wax+") else self._for_reading(path)

    def _for_descriptor(self, path: str, flags: int, *_: Any, **__: Any) -> str:
        return self._for_writing(path) if flags & _WRITE_FLAGS else self._for_reading(path)

    def _merge_listings(self) -> None:
        scan = os.scandir

        def entries(folder: Any = ".") -> list[Any] | None:
            path = self._users_path(folder)
            with self._unpatched() if path else nullcontext():
                if path is None or not (self._is_covered(path) or os.path.isdir(self._marks + path)):
                    return None
                if self._is_covered(path):
                    return list(scan(self._files + path))
                ours = list(scan(self._files + path)) if os.path.isdir(self._files + path) else []
                covered = [each for each in ours if self._is_covered(os.path.join(path, each.name))]
                return covered + [e for e in scan(folder) if not self._is_covered(os.path.join(path, e.name))]

        def scandir(folder: Any = ".") -> Any:
            return scan(folder) if (found := entries(folder)) is None else _Listing(found)

        def listdir(folder: Any = ".", list_names: Any = os.listdir) -> Any:
            return list_names(folder) if (found := entries(folder)) is None else [e.name for e in found]

        vars(os).update(scandir=scandir, listdir=listdir)


class _Listing:
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Listing":
        return self

    __enter__ = __iter__

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        """Nothing is open."""

    __exit__ = close


def _refuse(path: str) -> None:
    raise PermissionError(f"the second run of the script must not change {path}")


def _native_writers() -> Iterator[tuple[Any, str, int]]:
    """What opens a file outside Python: the owner, the name, and the position of the path."""
    yield torch._C, "PyTorchFileWriter", 0
    with suppress(ImportError):
        yield importlib.import_module("safetensors"), "serialize_file", 1
