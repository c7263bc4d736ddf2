"""An implementation's public names, wherever in its modules they live."""

import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from fsdp_conformance.errors import LoudMismatch


class Namespace:
    def __init__(self, modules: Iterable[str]) -> None:
        self._modules = [importlib.import_module(name) for name in modules]

    def __getattr__(self, name: str) -> Any:
        for module in self._modules:
            # `wrap` is both a function and the submodule that holds it.
            if hasattr(module, name) and not isinstance(getattr(module, name), ModuleType):
                return getattr(module, name)
        raise LoudMismatch(
            f"the API has no {name!r} in {', '.join(module.__name__ for module in self._modules)}"
        )
