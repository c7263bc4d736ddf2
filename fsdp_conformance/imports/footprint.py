"""What code a process has run: which functions of the user's own source, and which other files."""

import os
import sys
import sysconfig
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType

from fsdp_conformance.imports.locations import PACKAGE, SUITES
from fsdp_conformance.imports.marking import Outline, marked_file, take_marks

#: The mark of a case whose ranks ended before they could say what they had run.
UNKNOWN = "unknown"
_MARKED = "marked "
_seen_modules: set[str] = set()
_outlines: dict[str, Outline] = {}


@dataclass(frozen=True)
class Footprint:
    functions: frozenset[str] = frozenset()
    #: The state of each file that was imported. Of a marked file, its functions are no part of that.
    files: dict[str, str] = field(default_factory=dict)

    def __or__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.functions | other.functions, other.files | self.files)

    @property
    def marked_files(self) -> list[str]:
        return [path for path, state in self.files.items() if state.startswith(_MARKED)]


def mark_imports() -> None:
    """From now on, the user's own source is imported with marks."""
    if "get_code" in vars(SourceFileLoader):
        return
    plain = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if type(loader) is not SourceFileLoader or not is_editable(loader.path):
            return plain(loader, name)
        outline, code = marked_file(loader.path)
        note_outline(loader.path, outline)
        return code

    # Not a finder: files that are imported by their path pass none.
    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def note_outline(path: str, outline: Outline) -> None:
    _outlines[path] = outline


def is_editable(path: str) -> bool:
    """Whether someone may be working on it. Python, torch, the harness and what is installed are not."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return not is_installed and not path.startswith(_fixed_folders())


@cache
def _fixed_folders() -> tuple[str, ...]:
    torch = getattr(find_spec("torch"), "submodule_search_locations", ())
    return tuple(f"{folder}{os.sep}" for folder in (PACKAGE, SUITES, sysconfig.get_path("stdlib"), *torch))


def take_footprint() -> Footprint:
    """Since the last call, in this process or in the one that it was forked from."""
    files = {}
    if len(sys.modules) != len(_seen_modules):
        loaded = dict(sys.modules)
        for name in loaded.keys() - _seen_modules:
            # Not `getattr`, to which a lazy module would answer by importing.
            if isinstance(path := getattr(loaded[name], "__dict__", {}).get("__file__"), str):
                files[path] = state_on_disk(path)
        _seen_modules.clear()
        _seen_modules.update(loaded)
    while _outlines:
        path, outline = _outlines.popitem()
        files[path] = _MARKED + outline.top_level
    return Footprint(take_marks(), files)


def state_on_disk(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "absent"
    return f"{status.st_size} {status.st_mtime_ns}"


def unchanged_functions(footprint: Footprint) -> frozenset[str] | None:
    """The marks of today's functions in its files. `None` if anything else in those has changed."""
    functions: set[str] = set()
    for path, state in footprint.files.items():
        if state.startswith(_MARKED):
            try:
                outline = marked_file(path)[0]
            except (OSError, SyntaxError, ValueError):
                return None
            functions |= outline.functions
            if state != _MARKED + outline.top_level:
                return None
        elif state != state_on_disk(path):
            return None
    return frozenset(functions) if footprint.functions <= functions else None
