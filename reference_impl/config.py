"""The settings of one unit. Both faces translate their arguments into a `UnitConfig`."""

from dataclasses import dataclass

import torch

from .topology import Topology


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes of one unit. Shards, their gradients and the optimizer keep the parameter's own dtype.

    Attributes:
        param_dtype: Parameters are gathered, and so computed with, in this dtype.
        reduce_dtype: Gradients are summed, over microbatches and ranks, in this dtype.
            Defaults to `param_dtype`.
        output_dtype: Floating-point outputs are cast to this dtype.
        cast_forward_inputs: Whether floating-point inputs are cast to `param_dtype`.
        buffer_dtype: Floating-point buffers are kept in this dtype.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True
    buffer_dtype: torch.dtype | None = None


@dataclass(frozen=True)
class OffloadPolicy:
    """Keep shards and their gradients on the compute device."""


@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Keep shards and their gradients, and therefore the optimizer, in host memory."""

    pin_memory: bool = True


@dataclass
class UnitConfig:
    """Everything that decides how a unit behaves.

    Attributes:
        reshard_after_forward: Whether to free the full parameters between forward and backward.
            `None` frees them except in the outermost unit, whose backward starts at once.
        cast_root_inputs: Cast the inputs of an outermost call even if the policy casts no others.
        check_order: Whether the ranks confirm before each collective that they mean the same one.
        gradient_divisor: What the summed gradients are divided by; by default the number of ranks.
    """

    topology: Topology
    precision: MixedPrecisionPolicy
    offload: OffloadPolicy
    reshard_after_forward: bool | None = None
    cast_root_inputs: bool = False
    check_order: bool = True
    gradient_divisor: float | None = None

    @property
    def device(self) -> torch.device:
        return self.topology.device

    @property
    def shard_device(self) -> torch.device:
        return torch.device("cpu") if isinstance(self.offload, CPUOffloadPolicy) else self.device

    @property
    def pins_memory(self) -> bool:
        return self.shard_device != self.device and getattr(self.offload, "pin_memory", False)
