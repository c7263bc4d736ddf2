"""Changes libraries from outside, whenever they are imported."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)


def when_imported(name: str, change: Callable[[Any], None]) -> None:
    """Calls `change` with the module: now if it has been imported, and otherwise as soon as it has."""
    if name in sys.modules:
        change(sys.modules[name])
        return
    _waiting[name].append(change)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def intercept(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the call, as a `partial` that is ready to be made, and then its positional arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(original, *args, **kwargs), *args)

    setattr(owner, name, intercepted)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (each for each in sys.meta_path if each is not _Finder and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for change in _waiting.pop(name, ()):
            change(sys.modules[name])
