"""Finds out what really trains: API, mesh, device and dtypes, whatever the script's options seem to say."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from fsdp_conformance.check.rank.models import Models, describe_mesh
from fsdp_conformance.check.records import ObservedSetup
from fsdp_conformance.observe.records import Collective

#: Smaller all-reduces carry losses and norms.
_LARGEST_SCALAR_BYTES = 64


class SetupWatcher:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._hooks: list[RemovableHandle] = []
        self._devices: set[str] = set()
        self._compute: set[str] = set()
        self._reduce: dict[bool, set[str]] = {True: set(), False: set()}

    def watch_layers(self) -> None:
        """What comes out of a matrix product shows autocast and the engine's policy alike."""
        devices, dtypes = self._devices, self._compute

        def note(module: nn.Module, args: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.is_floating_point():
                devices.add(output.device.type)
                dtypes.add(_name(output.dtype))

        for _, module in self._models.named_modules():
            name = type(module).__name__
            if "Linear" in name or "Conv" in name:
                self._hooks.append(module.register_forward_hook(note))

    def note_reduction(self, collective: Collective) -> None:
        is_large = collective.kind == "all_reduce" and collective.nbytes > _LARGEST_SCALAR_BYTES
        if collective.scatters_sums or is_large:
            self._reduce[collective.scatters_sums].add(collective.dtype)

    def describe(self, parameters: list[Tensor]) -> ObservedSetup:
        for hook in self._hooks:
            hook.remove()
        meshes = [describe_mesh(each.device_mesh) for each in parameters if isinstance(each, DTensor)]
        return ObservedSetup(
            _distinct(call.api for call in self._models.calls),
            _distinct(meshes or (call.mesh for call in self._models.calls)),
            _distinct(self._devices or (each.device.type for each in parameters)),
            _distinct(_name(each.dtype) for each in parameters),
            _distinct(self._compute),
            _distinct(self._reduce[True] or self._reduce[False]),
        )


def _distinct(words: Iterable[str]) -> list[str]:
    return sorted(set(words))


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
