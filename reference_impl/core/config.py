"""The settings of one unit. Both APIs translate their arguments into a `UnitConfig`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import nn

from .topology import Topology


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes of one unit. Shards, their gradients and the optimizer keep the parameter's own dtype.

    Attributes:
        param_dtype: Parameters are gathered, and so computed with, in this dtype.
        reduce_dtype: Gradients are summed, over microbatches and ranks, in this dtype.
            Defaults to the parameter's own since torch 2.15, and to `param_dtype` before.
        output_dtype: Floating-point outputs are cast to this dtype.
        cast_forward_inputs: Whether floating-point inputs are cast to `param_dtype`.
        buffer_dtype: Floating-point buffers are kept in this dtype.
        param_dtype_override_fn: Returns a parameter's own dtype to exempt it from `param_dtype`.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True
    buffer_dtype: torch.dtype | None = None
    param_dtype_override_fn: Callable[[nn.Parameter], torch.dtype | None] | None = field(
        default=None, kw_only=True
    )

    def exempts(self, param: nn.Parameter) -> bool:
        chosen = self.param_dtype_override_fn(param) if self.param_dtype_override_fn else None
        if chosen not in (None, self.param_dtype, param.dtype):
            raise ValueError(
                f"param_dtype_override_fn returned {chosen!r}. Return None, {self.param_dtype}, or the "
                f"parameter's own {param.dtype}."
            )
        return chosen not in (None, self.param_dtype)


@dataclass(frozen=True)
class OffloadPolicy:
    """Keep shards and their gradients on the compute device."""


@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Keep shards and their gradients, and therefore the optimizer, in host memory."""

    pin_memory: bool = True


class BackwardPrefetch(Enum):
    """When the next unit's gather starts: before this unit's gradients are computed, or after."""

    BACKWARD_PRE = auto()
    BACKWARD_POST = auto()


@dataclass
class UnitConfig:
    """Everything that decides how a unit behaves.

    Attributes:
        reshard_after_forward: Whether to free the full parameters between forward and backward.
            `None` frees them except in the outermost unit, whose backward starts at once.
        cast_root_inputs: Cast the inputs of an outermost call even if the policy casts no others.
        check_order: Whether the ranks confirm before each collective that they mean the same one.
        gradient_divisor: What the summed gradients are divided by; by default the number of ranks.
        reshard_to: Between forward and backward, shard over this many neighbours only.
        reshard_after_backward: With `False` the full parameters stay for the next forward.
        unshard_in_backward: `False` for modules whose backward does not read their parameters.
        forward_prefetch: Whether to start gathering the unit that came next in the last pass.
        reductions_in_flight: How many units' gradients may be on their way before backward waits.
        zeros_for_unused: Give a parameter that no rank used a zero gradient, and not `None`.
        keeps_low_precision_grads: Leave the shards' gradients in the dtype that was computed with.
        reduce_hook: Averages a grid of gradients into its second argument, in the engine's place.
        after_reduce: May change this rank's averaged gradients in place, on `after_reduce_stream`.
        reduces_in_own_dtype: Without a `reduce_dtype`, sum in the shards' dtype and not that of computing.
        keeps_storage: Never free the full parameters' memory, so that their addresses stay the same.
        packs_on_compute_stream: Allocate and fill the gathers' buffers on the stream that computes.
        prepare_reduce_input: Given the gradients, returns the user's function that packs them.
    """

    topology: Topology
    precision: MixedPrecisionPolicy
    offload: OffloadPolicy
    reshard_after_forward: bool | None = None
    cast_root_inputs: bool = False
    check_order: bool = True
    gradient_divisor: float | None = None
    reshard_to: int | None = None
    reshard_after_backward: bool = True
    unshard_in_backward: bool = True
    forward_prefetch: bool = True
    backward_prefetch: BackwardPrefetch | None = BackwardPrefetch.BACKWARD_PRE
    reductions_in_flight: int = 1
    zeros_for_unused: bool = False
    keeps_low_precision_grads: bool = False
    reduce_hook: Callable[[torch.Tensor, torch.Tensor], object] | None = None
    after_reduce: Callable[[torch.Tensor], object] | None = None
    after_reduce_stream: torch.Stream | None = None
    reduces_in_own_dtype: bool = False
    keeps_storage: bool = False
    packs_on_compute_stream: bool = False
    prepare_reduce_input: Callable[..., Callable[[torch.Tensor], object]] | None = None

    @property
    def device(self) -> torch.device:
        return self.topology.device

    @property
    def shard_device(self) -> torch.device:
        return torch.device("cpu") if isinstance(self.offload, CPUOffloadPolicy) else self.device

    @property
    def pins_memory(self) -> bool:
        return self.shard_device != self.device and getattr(self.offload, "pin_memory", False)
