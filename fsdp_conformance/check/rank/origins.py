"""The parameters as the script gave them to the engine: their size, and their values on this rank."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_conformance.check.rank.host_copies import digest, read
from fsdp_conformance.check.rank.layout import Piece, positions_of
from fsdp_conformance.check.rank.models import Models, ShardingCall, live_modules, plain_name
from fsdp_conformance.check.records import InitialValue, ModelSize
from fsdp_conformance.observe.memory import local_piece

_SAMPLES = 64


@dataclass(frozen=True)
class _Sample:
    call: ShardingCall
    digest: str
    positions: Tensor
    values: Tensor

    def is_kept(self, piece: Piece, held: Tensor) -> bool:
        whole = torch.zeros(piece.numel, dtype=held.dtype, device="cpu")
        whole[self.positions] = self.values.to(held.dtype)
        whole[slice(None) if piece.whole is None else piece.whole] = held
        return digest(whole[self.positions]) == digest(self.values.to(held.dtype))


class Origins:
    def __init__(self) -> None:
        self._samples: weakref.WeakKeyDictionary[nn.Module, dict[str, _Sample]] = weakref.WeakKeyDictionary()

    def remember(self, call: ShardingCall, modules: list[nn.Module]) -> None:
        for module in (each for top in modules for each in top.modules()):
            if module not in self._samples:
                self._samples[module] = {
                    name: _sample(call, read(parameter))
                    for name, parameter in module._parameters.items()
                    if type(parameter) is nn.Parameter and not parameter.is_meta and parameter.numel()
                }

    def forget(self, modules: list[nn.Module]) -> None:
        """For modules whose weights the engine broadcasts."""
        self._samples.update({each: {} for top in modules for each in top.modules()})

    def altered_by(self, call: ShardingCall) -> Iterator[str]:
        """The parameters whose shards, as DTensors, are not the values that the engine was given."""
        for top in call.modules:
            for path, module in top.named_modules():
                for name, sample in self._samples.get(module, {}).items():
                    shard = module._parameters.get(name)
                    if sample.call is call and isinstance(shard, DTensor):
                        piece = Piece(name, shard.numel(), whole=positions_of(shard))
                        if not sample.is_kept(piece, read(shard)):
                            yield plain_name(path, name)

    def of(
        self, models: Models, pieces: Mapping[str, Piece], start: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, InitialValue]]:
        for path, module in models.named_modules():
            for attribute, sample in self._samples.get(module, {}).items():
                name = plain_name(path, attribute)
                if name in start and pieces[name].numel > sample.positions[-1]:
                    is_kept = sample.is_kept(pieces[name], start[name])
                    yield name, InitialValue(sample.call.group, sample.digest, sample.call.line, is_kept)


def _sample(call: ShardingCall, values: Tensor) -> _Sample:
    positions = torch.arange(0, len(values), max(1, len(values) // _SAMPLES), device="cpu")
    return _Sample(call, digest(values), positions, values[positions])


def report_size_while_building(send: Callable[[ModelSize], None]) -> Callable[[], None]:
    """Returns what to call at the first sharding, when the model is complete."""
    elements = nbytes = reported = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal elements, nbytes, reported
        if parameter is not None and not parameter.is_meta:
            elements, nbytes = elements + parameter.numel(), nbytes + parameter.nbytes
            if nbytes > 1.1 * reported + 2**20:
                reported = nbytes
                send(ModelSize(elements, nbytes, nbytes, is_complete=False))

    handle = nn.modules.module.register_module_parameter_registration_hook(count)

    def complete() -> None:
        handle.remove()
        found = {id(p): p for module in live_modules() for p in module._parameters.values() if p is not None}
        sizes = [(local_piece(p).numel() * p.element_size(), p.requires_grad) for p in found.values()]
        trainable = sum(size for size, is_trainable in sizes if is_trainable)
        total = sum(parameter.numel() for parameter in found.values())
        send(ModelSize(total, sum(size for size, _ in sizes), trainable, is_complete=True))

    return complete
