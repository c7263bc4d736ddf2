"""Changes libraries from outside, whenever they are imported."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_Change = Callable[[Any], None]
_waiting: dict[str, list[_Change]] = {}


def when_imported(name: str, change: _Change) -> None:
    """Calls `change` with the module: now if it has been imported, and otherwise as soon as it has."""
    module: Any = sys.modules.get(name)
    if module is not None and not getattr(module.__spec__, "_initializing", False):
        change(module)
        return
    _waiting.setdefault(name, []).append(change)
    if module is not None:  # Its own imports have led here.
        module.__spec__.__class__ = _WatchedSpec
    elif _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


def intercept(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the call, as a `partial` that is ready to be made, and then its positional arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(original, *args, **kwargs), *args)

    setattr(owner, name, intercepted)


class _Watcher:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (each for each in sys.meta_path if each is not _Watcher and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            spec.__class__ = _WatchedSpec
        return spec


class _WatchedSpec(ModuleSpec):
    """The import system lowers this flag once the module has run, or has failed and been removed."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.name in sys.modules:
            for change in _waiting.pop(self.name, ()):
                change(sys.modules[self.name])
