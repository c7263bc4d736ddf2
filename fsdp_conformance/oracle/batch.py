"""One rank's data for one forward, and how any participant runs it."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.oracle.workload import SEEDING, Inputs, named_tensors


@dataclass(frozen=True)
class PerRank:
    """A forward argument that differs between ranks: a function of the data-parallel rank."""

    value: Callable[[int], Any]


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    seed: int
    #: Multiplies the loss.
    weight: float = 1.0

    @classmethod
    def draw(cls, inputs: Inputs, seed: int) -> "Batch":
        drawn = inputs(torch.Generator().manual_seed(seed))
        if isinstance(drawn, Mapping):
            return cls((), dict(drawn), seed)
        return cls(drawn if type(drawn) is tuple else (drawn,), {}, seed)

    @property
    def phase(self) -> float:
        return self.seed % 1009 / 160

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(self, args=map_tensors(function, self.args), kwargs=map_tensors(function, self.kwargs))

    def to(self, device: torch.device, dtype: torch.dtype | None) -> "Batch":
        """A copy, so that a model may change its input in place."""
        return self.map(lambda t: t.to(device, dtype_for(t, dtype), copy=True))

    def tensors(self) -> dict[str, Tensor]:
        return dict(named_tensors(self.args, "args")) | dict(named_tensors(self.kwargs, "kwargs"))

    def requiring_grad(self) -> "Batch":
        return self.map(lambda t: t.requires_grad_(t.is_floating_point()))

    def seed_host_generator(self) -> None:
        """Gives the implementation and the oracle the same dropout masks."""
        with SEEDING:
            torch.default_generator.manual_seed(self.seed)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return type(value)({key: map_tensors(function, item) for key, item in value.items()})  # type: ignore[call-arg]
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return replace(value, **{f.name: map_tensors(function, getattr(value, f.name)) for f in fields})
    return value


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def dtype_for(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    """Its dtype where floats get `dtype`, or `None` for its own. A complex tensor only follows float64."""
    if tensor.is_complex():
        return torch.complex128 if dtype == torch.float64 else None
    return dtype if tensor.is_floating_point() else None
