"""The public API of the installed PyTorch's FSDP, by introspection."""

import enum
import importlib
import inspect
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_PUBLIC_MODULES = ("torch.distributed.fsdp", "torch.distributed.fsdp.experimental")


def public_api() -> Iterator[str]:
    """Each name, each `Class.member`, and each `function(optional_argument)`."""
    for module in map(importlib.import_module, filter(find_spec, _PUBLIC_MODULES)):
        for name in module.__all__:
            yield from _items(name, getattr(module, name))


def undescribed_api() -> list[str]:
    """What no described release has, and so no case can use."""
    described = set(Path(__file__).with_name("described_api.txt").read_text(encoding="utf-8").split())
    return [item for item in public_api() if item not in described]


def _items(name: str, value: Any) -> Iterator[str]:
    yield name
    if isinstance(value, enum.EnumMeta):
        yield from (f"{name}.{member}" for member in value.__members__ if member[0] != "_")
    elif inspect.isfunction(value) or inspect.isclass(value):
        parameters = inspect.signature(value).parameters.values()
        yield from (f"{name}({p.name})" for p in parameters if p.default is not p.empty and p.name[0] != "_")
        for member in vars(value) if inspect.isclass(value) else ():
            if member[0] != "_" and inspect.isfunction(method := getattr(value, member)):
                yield from _items(f"{name}.{member}", method)
