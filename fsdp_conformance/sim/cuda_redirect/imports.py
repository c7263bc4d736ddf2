"""Adjusts another library once it is imported, so that the redirect itself imports none."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_Adjust = Callable[[Any], None]


def after_import(name: str, adjust: _Adjust) -> None:
    module: Any = sys.modules.get(name)
    if module is None:
        sys.meta_path.insert(0, _Watcher(name, adjust))
    elif getattr(module.__spec__, "_initializing", False):  # Its `import torch` has led to the redirect.
        _when_loaded(module.__spec__, adjust)
    else:
        adjust(module)


def _when_loaded(spec: ModuleSpec, adjust: _Adjust) -> None:
    class Watched(ModuleSpec):
        """The import system lowers this flag once the module has run, or has failed and been removed."""

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value and self.name in sys.modules:
                adjust(sys.modules[self.name])

    spec.__class__ = Watched


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, adjust: _Adjust) -> None:
        self._name, self._adjust = name, adjust

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None:
            _when_loaded(spec, self._adjust)
        return spec
