"""Imports a copy of the reference engine and its adapter under another name, with some files changed."""

import importlib
import importlib.abc
import importlib.util
import linecache
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import PurePosixPath
from types import CodeType
from typing import Any

from fsdp_conformance.mutants.patch import engine_file


def patched_adapter(name: str, sources: Mapping[str, str]) -> Any:
    """`sources` gives the new text of some files, by file name."""
    package = f"reference_impl_{name}"
    sys.meta_path.insert(0, _CopyFinder(package, sources))
    module = importlib.import_module(f"{package}.adapter")
    adapter = module.ReferenceAdapter()
    adapter.name, adapter.api_modules = name, module.api_of(package)
    return adapter


class _CopyFinder(importlib.abc.MetaPathFinder):
    """The engine's imports are all relative, so the copy's modules import one another."""

    def __init__(self, package: str, sources: Mapping[str, str]) -> None:
        self._package = package
        self._sources = sources

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = fullname.partition(".")
        if package != self._package:
            return None
        path = module.replace(".", "/")
        name = str(PurePosixPath(path, "__init__.py")) if engine_file(path).is_dir() else f"{path}.py"
        if name not in self._sources:
            return importlib.util.spec_from_file_location(fullname, engine_file(name))
        # A path that does not exist, so that tracebacks show the changed text and not the file's.
        label = str(engine_file("__init__.py").parent.with_name(package) / name)
        loader = _TextLoader(fullname, label, self._sources[name])
        return importlib.util.spec_from_file_location(fullname, label, loader=loader)


class _TextLoader(SourceFileLoader):
    def __init__(self, fullname: str, path: str, source: str) -> None:
        super().__init__(fullname, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        lines = self._source.splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._source), None, lines, self.path)
        return compile(self._source, self.path, "exec", dont_inherit=True)
