"""Our two packages with common names, `suites` and `reference_impl`, beside a user's of the same names."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from fsdp_conformance.imports.locations import ENGINE, SUITES

_PRIVATE_ENGINE = "_fsdp_reference_impl"
_LOCATIONS = {"fsdp_conformance.suites": SUITES, _PRIVATE_ENGINE: ENGINE}
#: The folders of the user's adapter or model. They come last on the path, yet before us for these names.
users_folders: list[str] = []


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _LOCATIONS:
            return importlib.util.spec_from_file_location(name, _LOCATIONS[name] / "__init__.py")
        if name in (SUITES.name, ENGINE.name):
            return PathFinder.find_spec(name, users_folders)
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def engine_module() -> str:
    """The name by which our reference engine is imported: its own, unless that is the user's."""
    found = importlib.util.find_spec(ENGINE.name)
    is_ours = found is not None and Path(found.origin or "").resolve().parent == ENGINE
    return ENGINE.name if is_ours else _PRIVATE_ENGINE
