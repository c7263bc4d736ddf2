"""Sketches all that training depends on: weights, optimizers, the scaler, and whatever else holds weights."""

import random
import re
from collections import deque
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from fsdp_conformance.check.journal import Part, Sketch, State
from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.rank.host_copies import digest, has_values, read
from fsdp_conformance.check.rank.loop import Loop, held_by
from fsdp_conformance.check.rank.models import plain_name
from fsdp_conformance.observe.memory import local_piece

_DEEPEST, _MOST_OBJECTS, _MOST_MEMBERS = 5, 50_000, 4096
_OPAQUE = (type, ModuleType, FunctionType, Tensor, DataLoader, Dataset, torch.optim.Optimizer)
_RANKS_OWN = re.compile(
    r"(?i)running_|amax|scale|(min|max)_val|hist|queue|bank|cache|memory|hidden|state|count|tokens|last|loss|stat"
)
_PLAIN = (str, bytes, int, float, type(None))
_UNSEEN_GENERATORS = (numpy.random.Generator, numpy.random.RandomState, random.Random)


def sketch_buffers(loop: Loop) -> dict[str, Sketch]:
    """Before a forward, which may change them. One that is not persistent may be a cache."""
    return _sketches(
        {
            plain_name(path, name): buffer
            for path, module in loop.models.named_modules()
            for name, buffer in module._buffers.items()
            if name not in module._non_persistent_buffers_set
        }
    )


def digest_own_buffers(loop: Loop) -> dict[str, str]:
    """Normalisation layers, quantisers and queues keep each rank's own values by design."""
    return {
        plain_name(path, name): digest(read(buffer))
        for path, module in loop.models.named_modules()
        for name, buffer in module._buffers.items()
        if name not in module._non_persistent_buffers_set and not _RANKS_OWN.search(name)
        if type(buffer) is Tensor and buffer.is_floating_point() and has_values(buffer)
    }


def sketch_state(loop: Loop, buffers: dict[str, Sketch], has_run: Collection[int]) -> State:
    """`has_run` has the ids of the modules that have been called."""
    weights, optimizers = _weights(loop), dict[str, Any]()
    names = {id(parameter): name for name, parameter in weights.items()}
    for optimizer in loop.optimizers():
        for parameter, state in getattr(optimizer, "state", {}).items():
            if id(parameter) in names and local_piece(parameter).numel() and isinstance(state, dict):
                optimizers |= {f"{key} of {names[id(parameter)]}": value for key, value in state.items()}
    gradients = (each.grad for each in weights.values() if each.is_leaf)
    finder = _CopyFinder(weights, [*weights.values(), *optimizers.values(), *gradients], has_run)
    scaler, has_unseen_generator = dict[str, Any](), False
    for name, value in _variables():
        finder.look_at(name, value)
        if issubclass(type(value), torch.amp.GradScaler):
            scaler |= {key: number for key, number in value.state_dict().items() if key == "scale"}
        has_unseen_generator |= issubclass(type(value), _UNSEEN_GENERATORS)
    parts = {Part.WEIGHTS: weights, Part.OPTIMIZER: optimizers, Part.SCALER: scaler, Part.COPY: finder.found}
    sketches = {part: _sketches(values) for part, values in parts.items()} | {Part.BUFFERS: buffers}
    return State(loop.step, sketches, frozenset(finder.in_use), has_unseen_generator)


def _weights(loop: Loop) -> dict[str, Tensor]:
    """The parameters of the models that train, frozen ones too, and the optimizers' others."""
    held = {id(each): each for optimizer in loop.optimizers() for each in held_by(optimizer)}
    found: dict[str, Tensor] = {}
    for prefix, root in loop.models.roots().items():
        if any(id(each) in held for each in root.parameters()):
            found |= {plain_name(prefix, name): each for name, each in root.named_parameters()}
    found |= loop.loose
    inside = set(map(id, found.values()))
    others = (each for key, each in held.items() if key not in inside)
    return found | {f"the optimizer's parameter {number}": each for number, each in enumerate(others, 1)}


class _CopyFinder:
    """Finds other modules, and collections of tensors that are sized like the parameters."""

    def __init__(self, weights: dict[str, Tensor], known: list[Any], has_run: Collection[int]) -> None:
        self._sizes = {
            size for each in weights.values() for size in (each.numel(), local_piece(each).numel())
        }
        self._known = {_address(each) for each in known if isinstance(each, Tensor)}
        self._has_run = has_run
        self.found: dict[str, Any] = {}
        self.in_use: set[str] = set()

    def look_at(self, name: str, value: Any) -> None:
        if issubclass(type(value), nn.Module):
            for path, module in value.named_modules():
                for key, parameter in module._parameters.items():
                    full = plain_name(name, f"{path}.{key}")
                    if parameter is not None and self._add(full, parameter) and id(module) in self._has_run:
                        self.in_use.add(full)
        elif self._is_like_weights(value):
            for key, member in _members(value):
                if isinstance(member, Tensor):
                    self._add(name + key, member)
        members = dict(_members(value))
        if not issubclass(type(value), dict | list | tuple) and any(
            map(self._is_like_weights, members.values())
        ):
            # An average that warms up counts its updates.
            self.found |= {name + key: each for key, each in members.items() if type(each) is int}

    def _is_like_weights(self, value: Any) -> bool:
        if not issubclass(type(value), dict | list | tuple):
            return False
        tensors = (each for _, each in _members(value) if issubclass(type(each), Tensor))
        sizes = [each.numel() for each in tensors if each.is_floating_point()]
        fitting = [size for size in sizes if size in self._sizes]
        return len(set(fitting)) >= min(2, len(self._sizes)) and 2 * len(fitting) > len(sizes)

    def _add(self, name: str, tensor: Tensor) -> bool:
        if is_new := (address := _address(tensor)) not in self._known:
            self._known.add(address)
            self.found[name] = tensor
        return is_new


def _address(tensor: Tensor) -> int:
    return local_piece(tensor).data_ptr() if has_values(tensor) else 0


def _variables() -> Iterator[tuple[str, Any]]:
    """What the script's variables lead to, each by its shortest name."""
    waiting: deque[tuple[str, Any, int]] = deque()
    for frame in reversed(lines.script_frames()):
        own = frame.f_globals if lines.is_users_own(frame.f_code.co_filename) else {}
        variables = {**own, **frame.f_locals}
        waiting += [(name, variables[name], 0) for name in sorted(variables) if not name.startswith("__")]
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        name, value, depth = waiting.popleft()
        if id(value) not in seen and not issubclass(type(value), _PLAIN + _OPAQUE):
            seen.add(id(value))
            yield name, value
            if depth < _DEEPEST:
                waiting += [(name + key, member, depth + 1) for key, member in _members(value)]


def _members(value: Any) -> list[tuple[str, Any]]:
    if issubclass(type(value), dict | list | tuple):
        if len(value) > _MOST_MEMBERS:
            return []
        pairs = list(dict.items(value)) if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", member) for key, member in pairs if isinstance(key, str | int)]
    try:  # a proxy or a lazy object would run code for `vars`
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return []
    is_module = issubclass(type(value), nn.Module)
    return [(f".{key}", each) for key, each in attributes.items() if not (is_module and key.startswith("_"))]


def _sketches(values: dict[str, Any]) -> dict[str, Sketch]:
    found = {}
    for name, value in values.items():
        leaves = (torch.tensor(float(x)) if isinstance(x, int | float) else x for x in tree_leaves(value))
        parts = [read(x) for x in leaves if isinstance(x, Tensor) and has_values(x) and not x.is_complex()]
        if parts and len(flat := torch.cat([part.double() for part in parts])):
            found[name] = Sketch(len(flat), digest(flat + 0.0), float(flat.dot(flat)))
    return found
