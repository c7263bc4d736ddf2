"""Samples of the weights after each step, and of what the script saves, at positions that all ranks share."""

import os
import re
import threading
import weakref
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from fsdp_conformance.check.journal import Catalogue, Exported, Parameter, Samples, SavedTensor, Weights
from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.rank.host_copies import digest, has_values, read, read_at
from fsdp_conformance.check.rank.layout import CannotFollow, Piece, positions_of
from fsdp_conformance.check.rank.loop import Loop
from fsdp_conformance.check.rank.models import plain_name
from fsdp_conformance.observe.memory import local_piece

_SAMPLES, _DEEPEST, _LONGEST_LIST = 32, 8, 4096
_NO_STATE = re.compile(r"(?i)arg|conf|cfg|hyper|hparam|opts|options|model")
_LARGEST_GENERATOR_STATE = 2**13


class _Place:
    """Which of a tensor's samples a rank holds, and where."""

    def __init__(self, numel: int, whole: Tensor | None) -> None:
        wanted = _positions(numel)
        self.slots, self.positions = torch.arange(_SAMPLES, device="cpu"), wanted
        if whole is not None:
            held = torch.isin(whole, wanted).nonzero().flatten()
            self.slots, found = (wanted[:, None] == whole[held]).nonzero().unbind(1)
            self.positions = held[found]

    def spread(self, values: Tensor) -> Samples:
        row = numpy.full(_SAMPLES, numpy.nan, numpy.float32)
        row[self.slots.tolist()] = values.float().tolist()
        return row


@cache
def _positions(numel: int) -> Tensor:
    """By the golden ratio, so that they fall in no one row or column."""
    return torch.tensor([int(index * 0.6180339887 % 1 * numel) for index in range(_SAMPLES)], device="cpu")


class Sampler:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._shapes: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[tuple[int, ...], int]]]
        self._shapes = weakref.WeakKeyDictionary()
        self._places: dict[str, tuple[Piece, _Place, int]] = {}
        self._first: dict[str, Samples] = {}
        self._last: dict[str, Samples] = {}

    def before_sharding(self, modules: list[nn.Module]) -> None:
        """FSDP1 hides shapes and ties."""
        for module in (each for top in modules for each in top.modules() if each not in self._shapes):
            own = module._parameters.items()
            self._shapes[module] = {name: (tuple(p.shape), id(p)) for name, p in own if p is not None}

    def after_step(self, steps_done: int, start: Mapping[str, Tensor]) -> None:
        """`start` has the first values of the pieces that have only now become known."""
        known = len(self._places)
        for name, (parameter, piece) in self._held().items():
            is_known = name in self._places and self._places[name][0] is piece
            if not is_known and parameter.requires_grad:
                place = _Place(piece.numel, piece.whole)
                self._places[name] = piece, place, local_piece(parameter).numel()
                first = start[name][place.positions] if name in start else torch.tensor(torch.nan)
                self._first.setdefault(name, place.spread(first))
        if len(self._places) > known:
            self._loop.send(self._catalogue())
            self._loop.send(Weights(0, numpy.stack(list(self._first.values()))))
        self._last = self._first | self._last | self._now()
        if self._last:
            self._loop.send(Weights(steps_done, numpy.stack([self._last[name] for name in self._places])))

    def describe(self, data: Any, path: str, *, is_distributed: bool) -> Exported:
        tensors, keys, states = [], set[str](), set[str]()
        for trail, value in leaves(data, ()):
            if isinstance(value, Tensor) and value.is_floating_point() and value.ndim:
                tensors += _saved_tensor(trail, value)
                continue
            keys.update(trail[: 1 if trail and _NO_STATE.search(trail[0]) else 2])
            is_bytes = type(value) is Tensor and value.dtype == torch.uint8 and has_values(value)
            if is_bytes and 0 < value.numel() <= _LARGEST_GENERATOR_STATE:
                states.add(digest(read(value)))
        is_main = threading.current_thread() is threading.main_thread()
        now = self._now() if is_main else {}
        edited = (n for n, row in now.items() if not numpy.array_equal(row, self._last[n], equal_nan=True))
        return Exported(
            self._loop.step,
            path,
            lines.current_line(),
            tuple(tensors),
            frozenset(keys),
            frozenset(states),
            frozenset(edited),
            is_distributed,
            is_in_background=not is_main,
            node=os.getenv("GROUP_RANK", ""),
        )

    def _held(self) -> dict[str, tuple[Tensor, Piece]]:
        """An empty piece of a flat parameter is in no tensor that would tell whether it is frozen."""
        return {
            name: (parameter, piece)
            for name, (parameter, piece) in self._loop.layout.pieces().items()
            if parameter.is_floating_point() and piece.numel and (piece.local is None or len(piece.local))
        }

    def _now(self) -> dict[str, Samples]:
        rows = {}
        for name, (parameter, piece) in self._loop.layout.pieces().items():
            known, place, size = self._places.get(name, (None, None, 0))
            if place and known is piece and has_values(parameter) and local_piece(parameter).numel() == size:
                rows[name] = _samples_of(parameter, piece, place)
        return rows

    def _catalogue(self) -> Catalogue:
        models, shapes, others = self._loop.models, dict[str, tuple[tuple[int, ...], int]](), set[str]()
        for path, module in models.named_modules():
            shapes |= {plain_name(path, name): facts for name, facts in self._shapes.get(module, {}).items()}
            others |= {plain_name(path, name) for name in module._buffers}
        trainable = {
            name: Parameter(piece.numel, shapes[name][0] if name in shapes else None)
            for name, (piece, _, _) in self._places.items()
        }
        owners = {shapes[name][::-1]: name for name in trainable if name in shapes}
        separate = self._loop.layout.pieces()
        tied = {name: owners.get(facts[::-1]) for name, facts in shapes.items() if name not in separate}
        meshes = (each.device_mesh for each in self._loop.layout.parameters() if isinstance(each, DTensor))
        widest = max(len(call.group) for call in models.calls)
        return Catalogue(
            trainable,
            {name: owner for name, owner in tied.items() if owner},
            frozenset((others | shapes.keys()) - trainable.keys()),
            is_model_parallel=any(mesh.size() > widest for mesh in meshes),
            frozen={
                name: (piece.numel, _samples_of(parameter, piece, _Place(piece.numel, piece.whole)))
                for name, (parameter, piece) in self._held().items()
                if name not in trainable and has_values(parameter)
            },
        )


def _samples_of(parameter: Tensor, piece: Piece, place: _Place) -> Samples:
    positions = place.positions if piece.local is None else piece.local[place.positions]
    return place.spread(read_at(parameter, positions))


def leaves(data: Any, trail: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(data, nn.Module):
        data = dict(data.named_parameters())
    if isinstance(data, list | tuple) and len(data) <= _LONGEST_LIST:
        data = dict(enumerate(data))
    if isinstance(data, Mapping) and data and len(trail) < _DEEPEST:
        for key, value in data.items():
            yield from leaves(value, (*trail, str(key)))
    else:
        yield trail, data


def _saved_tensor(trail: tuple[str, ...], tensor: Any) -> list[SavedTensor]:
    shape, whole = tuple(tensor.size()), None
    if isinstance(tensor, ShardedTensor):
        if len(shards := tensor.local_shards()) != 1:
            return []
        box = zip(shards[0].metadata.shard_offsets, shards[0].metadata.shard_sizes, strict=True)
        whole = torch.arange(tensor.size().numel(), device="cpu").view(shape)
        whole = whole[tuple(slice(a, a + n) for a, n in box)]
        tensor, whole = shards[0].tensor, whole.flatten()
    elif isinstance(tensor, DTensor):
        try:
            whole = positions_of(tensor)
        except CannotFollow:
            return []
    if not has_values(tensor) or tensor.element_size() < 2:
        return []
    return [sampled(trail, shape, read(tensor), whole)]


def sampled(
    trail: tuple[str, ...], shape: tuple[int, ...], values: Tensor, whole: Tensor | None
) -> SavedTensor:
    """`values` are flat and on the host. If they are only a part, `whole` has their positions."""
    numel, dtype = int(numpy.prod(shape)), str(values.dtype).removeprefix("torch.")
    place = _Place(numel, whole if numel else torch.zeros(0, dtype=torch.long, device="cpu"))
    samples, is_finite = place.spread(values[place.positions]), bool(values.isfinite().all())
    return SavedTensor(".".join(trail[:-1]), "".join(trail[-1:]), shape, dtype, samples, is_finite)
