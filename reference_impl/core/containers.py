"""Reach the tensors in a module's inputs and outputs, whatever holds them."""

import copy
import dataclasses
import types
from collections import deque
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

_OPAQUE = (str, bytes, int, float, type(None), type, nn.Module, types.ModuleType, types.FunctionType)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with `function` applied to its tensors. A container is copied only if it changes.

    Objects other than collections and dataclasses are left alone: a copy of, say, an attention cache
    would swallow the module's updates to it.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (tuple, list, set, frozenset, deque)):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        return _replace(function, value, value.items(), type(value).__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _replace(function, value, _attributes(value).items(), object.__setattr__)
    return value


def _replace(
    function: Callable[[torch.Tensor], torch.Tensor],
    container: Any,
    items: Iterable[tuple[Any, Any]],
    assign: Callable[[Any, Any, Any], None],
) -> Any:
    changes = [(key, new) for key, old in items if (new := map_tensors(function, old)) is not old]
    if changes:
        container = copy.copy(container)
        for key, new in changes:
            assign(container, key, new)
    return container


def find_tensors(value: Any) -> list[torch.Tensor]:
    """Every tensor in `value`, also those in the attributes of arbitrary objects."""
    tensors, seen, pending = [], set(), [value]
    while pending:
        item = pending.pop()
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            tensors.append(item)
        elif isinstance(item, (tuple, list, set, frozenset, deque)):
            pending.extend(item)
        else:
            pending.extend(item.values() if isinstance(item, MutableMapping) else _attributes(item).values())
    return tensors


def underlying(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What autograd records for `tensor`: itself without the wrappers of `torch.func`, and any tangents."""
    tangent = forward_ad.unpack_dual(tensor).tangent if forward_ad._current_level >= 0 else None
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return [tensor] if tangent is None else [tensor, *underlying(tangent)]


def _attributes(value: object) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {**slots, **getattr(value, "__dict__", {})}
