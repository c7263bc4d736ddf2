"""Which elements of which whole parameter a rank's own tensors hold, found without an engine's internals."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_conformance.check.rank import entry_points
from fsdp_conformance.check.rank.host_copies import digest, read
from fsdp_conformance.check.rank.models import Models, plain_name
from fsdp_conformance.observe.memory import local_piece

#: Digits of this base are exact in every dtype that weights are trained in.
_BASE, _DIGITS = 128, 5


class CannotFollow(Exception):
    """The check cannot compare this script with its shadow. The message completes "because ..."."""


@dataclass
class Piece:
    name: str
    #: Of the whole parameter.
    numel: int
    #: Positions in the rank's flattened tensor and in the flattened parameter. `None` is all, in order.
    local: Tensor | None = None
    whole: Tensor | None = None

    def __post_init__(self) -> None:
        self.is_part = self.whole is not None and len(self.whole) < self.numel
        self.place = digest(self.whole) if self.whole is not None and self.is_part else f"whole {self.numel}"

    def cut(self, local: Tensor) -> Tensor:
        return local if self.local is None else local[self.local]

    def take(self, whole: Tensor) -> Tensor:
        return whole if self.whole is None else whole[self.whole]


class PieceLayout:
    def __init__(self, models: Models) -> None:
        self._models = models
        #: By id. Weak references would keep `Module.to` from swapping a parameter's contents.
        self._known: dict[int, tuple[Tensor, list[Piece]]] = {}
        self._local_sizes: dict[int, int] = {}
        self._owners: dict[str, Tensor] = {}
        self._traced: set[str] = set()

    def parameters(self) -> list[Tensor]:
        return list({id(parameter): parameter for parameter in self._owners.values()}.values())

    def pieces_of(self, parameter: Tensor) -> list[Piece]:
        return self._known.get(id(parameter), (parameter, []))[1]

    def is_sharded_now(self, parameter: Tensor) -> bool:
        """Inside `summon_full_params`, the same object holds the full values."""
        pieces = self.pieces_of(parameter)
        is_part = any(piece.is_part and len(piece.whole) for piece in pieces)  # type: ignore[arg-type]
        return is_part and local_piece(parameter).numel() == self._local_sizes[id(parameter)]

    def pieces(self) -> dict[str, tuple[Tensor, Piece]]:
        return {piece.name: (each, piece) for each in self.parameters() for piece in self.pieces_of(each)}

    def by_name(self, values: Mapping[int, Tensor]) -> dict[str, Tensor]:
        """`values` has a flat local tensor for some parameters, by their ids."""
        return {
            name: piece.cut(values[id(parameter)])
            for name, (parameter, piece) in self.pieces().items()
            if id(parameter) in values
        }

    def refresh(self, *, wrappers_hide_shapes: bool, may_communicate: bool) -> None:
        for prefix, root in self._models.roots().items():
            wrappers = _outermost_wrappers(root) if wrappers_hide_shapes else []
            if not wrappers:
                for name, parameter in root.named_parameters():
                    self.add(plain_name(prefix, name), parameter)
            elif may_communicate and prefix not in self._traced:
                self._traced.add(prefix)
                for shard, pieces in _trace_pieces(prefix, root, wrappers):
                    self._add(shard, pieces)

    def add(self, name: str, parameter: Tensor) -> None:
        """For a plain tensor or a DTensor, which say themselves what they hold."""
        owner = self._owners.get(name)
        is_gathered = isinstance(owner, DTensor) and (
            not isinstance(parameter, DTensor) or parameter.device_mesh.ndim < owner.device_mesh.ndim
        )
        if owner is not parameter and not is_gathered and not parameter.is_meta:
            self._known.pop(id(owner), None)
            self._add(parameter, [Piece(name, parameter.numel(), whole=positions_of(parameter))])

    def _add(self, parameter: Tensor, pieces: list[Piece]) -> None:
        self._known[id(parameter)] = parameter, pieces
        self._local_sizes[id(parameter)] = local_piece(parameter).numel()
        self._owners |= dict.fromkeys((piece.name for piece in pieces), parameter)


def positions_of(parameter: Tensor) -> Tensor | None:
    if not isinstance(parameter, DTensor) or all(each.is_replicate() for each in parameter.placements):
        return None
    mesh = parameter.device_mesh
    positions = torch.arange(parameter.numel(), device="cpu").view(parameter.shape)
    for dim, placement in enumerate(parameter.placements):
        if hasattr(placement, "_split_tensor"):
            parts, _ = placement._split_tensor(positions, mesh.size(dim), with_padding=False)
            positions = parts[mesh.get_local_rank(dim)]
    if positions.numel() != local_piece(parameter).numel():
        raise CannotFollow(f"a parameter's shard does not fit its placements {parameter.placements}")
    return positions.flatten().clone()


def _outermost_wrappers(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, entry_points.wrapper_class()):
        return [module]
    return [wrapper for child in module.children() for wrapper in _outermost_wrappers(child)]


def _trace_pieces(
    prefix: str, root: nn.Module, wrappers: list[nn.Module]
) -> Iterable[tuple[Tensor, list[Piece]]]:
    """Writes each element's number into the shards, digit by digit, and sees where a gather shows it."""
    true_values = _gathered(prefix, root, wrappers)  # this also leaves every unit sharded
    parameters: list[Tensor] = list(root.parameters())
    saved = [read(parameter) for parameter in parameters]
    sizes = [len(values) for values in saved]
    numbers = torch.arange(sum(sizes), device="cpu")

    def shown(tags: Tensor) -> dict[str, Tensor]:
        _write(parameters, tags.split(sizes))
        return _gathered(prefix, root, wrappers)

    own_tag = dist.get_rank() % (_BASE - 1) + 1
    try:
        tagged = shown(torch.full_like(numbers, own_tag))
        mine = {name: (values == own_tag).nonzero().flatten() for name, values in tagged.items()}
        sources = {name: torch.zeros_like(positions) for name, positions in mine.items()}
        for scale in (_BASE**digit for digit in range(_DIGITS)):
            for name, values in shown(numbers // scale % _BASE).items():
                sources[name] += values[mine[name]].long() * scale
    finally:
        _write(parameters, saved)

    ends = torch.tensor(sizes, device="cpu").cumsum(0)
    found: list[list[Piece]] = [[] for _ in parameters]
    for name, source in sources.items():
        index = int(torch.searchsorted(ends, source[0], right=True)) if len(source) else 0
        local = source - (int(ends[index]) - sizes[index]) if index < len(sizes) else source - math.inf
        fits = bool(((local >= 0) & (local < sizes[min(index, len(sizes) - 1)])).all())
        if not fits or digest(saved[index][local]) != digest(true_values[name][mine[name]].to(saved[index])):
            raise CannotFollow(f"`summon_full_params` does not show the values that the ranks hold of {name}")
        found[index].append(Piece(name, len(true_values[name]), local, mine[name]))
    return zip(parameters, found, strict=True)


def _gathered(prefix: str, root: nn.Module, wrappers: list[nn.Module]) -> dict[str, Tensor]:
    paths = {id(module): name for name, module in root.named_modules()}
    inside = {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}
    whole = {plain_name(prefix, n): read(p) for n, p in root.named_parameters() if id(p) not in inside}
    for wrapper in wrappers:
        path = plain_name(prefix, paths[id(wrapper)])
        with warnings.catch_warnings(), entry_points.wrapper_class().summon_full_params(wrapper, True, False):
            warnings.simplefilter("ignore")
            whole |= {plain_name(path, name): read(each) for name, each in wrapper.named_parameters()}
    return whole


def write(tensor: Tensor, flat: Tensor) -> None:
    local = local_piece(tensor).data
    local.copy_(flat.view(local.shape))


def _write(parameters: list[Tensor], values: Iterable[Tensor]) -> None:
    _wait_for_device()
    for parameter, flat in zip(parameters, values, strict=True):
        write(parameter, flat)
    _wait_for_device()


def _wait_for_device() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
