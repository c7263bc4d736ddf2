"""Imports a test class in a worker, the way the runner's process had it."""

import ast
import importlib.util
import sys
import threading
from collections.abc import Sequence
from functools import lru_cache, reduce
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from _pytest.assertion.rewrite import rewrite_asserts

from fsdp_conformance.imports.footprint import is_editable, note_outline
from fsdp_conformance.imports.marking import Outline, mark
from fsdp_conformance.spec.errors import HarnessError
from fsdp_conformance.trial.job import CaseAddress

_lock = threading.Lock()
_conftests: set[str] = set()


def import_case_class(address: CaseAddress, import_path: Sequence[str]) -> Any:
    if "<locals>" in address.class_name:
        raise HarnessError(f"ranks cannot import {address.class_name}; define it at the top of its module")
    with _lock:
        sys.path[:0] = [entry for entry in import_path if entry not in sys.path]
        for name, file in address.conftests:
            if file not in _conftests:
                _load(name, file)
                _conftests.add(file)
        # Under its own name, a script would run its tests again.
        name = "__fsdp_main__" if address.module == "__main__" else address.module
        module = sys.modules.get(name)
        if getattr(module, "__file__", None) != address.file:
            module = _load(name, address.file)
    return reduce(getattr, address.class_name.split("."), module)


def compile_case_file(file: str) -> CodeType:
    """Gives a plain `assert` on a rank the explanation that it has under pytest."""
    outline, code = _compiled(Path(file).read_bytes(), file)
    if outline is not None:
        note_outline(file, outline)
    return code


@lru_cache(maxsize=256)
def _compiled(source: bytes, file: str) -> tuple[Outline | None, CodeType]:
    tree = ast.parse(source, file)
    outline = mark(tree, file) if is_editable(file) else None
    if b"assert" in source:
        rewrite_asserts(tree, source, file)
    return outline, compile(tree, file, "exec", dont_inherit=True)


def _load(name: str, file: str) -> ModuleType:
    loader = _ExplainingLoader(name, file)
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


class _ExplainingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile_case_file(self.path)
