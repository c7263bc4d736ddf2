"""What the harness asks of an implementation. An adapter sees only settings whose feature it claims."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_conformance.oracle.policies import Clip, Precision


class Placement(Enum):
    """Where the model is when the adapter receives it."""

    DEVICE = "device"
    #: On the CPU. Give the implementation `plan.device` and let it do the move.
    HOST = "host"
    #: On the CPU. Name no device if the API allows that; the optimizer factory then moves the model.
    MOVED_AFTER = "moved_after"
    #: On the meta device. Materialise it; each module's `reset_parameters()` fills its own tensors.
    META = "meta"


class Wrapping(Enum):
    """How a user would have named the units. Only an API with several ways needs to look."""

    MANUAL = "manual"
    POLICY = "policy"
    #: By size: `units` is what a threshold of `plan.min_unit_numel` parameters gives.
    SIZE = "size"


@dataclass(frozen=True)
class Plan:
    """How to shard one model. A field keeps its default unless the adapter claims the feature for it."""

    #: This rank's device.
    device: torch.device
    #: The data-parallel ranks, with dimensions `("shard",)`, or `("replicate", "shard")` for HSDP.
    mesh: DeviceMesh
    #: The submodules that are gathered one at a time, innermost first. The root is a unit as well.
    units: tuple[nn.Module, ...] = ()
    #: How a user would have named the units.
    wrapping: Wrapping = Wrapping.MANUAL
    #: With `Wrapping.SIZE`, the least number of parameter elements in a unit.
    min_unit_numel: int = 0
    #: With `False`, parameters stay unsharded from forward to backward.
    reshard_after_forward: bool = True
    #: The mixed-precision policy.
    precision: Precision = Precision()
    #: Units that depart from `precision`.
    unit_precision: Mapping[nn.Module, Precision] = field(default_factory=dict)
    #: Keep parameters, gradients and optimizer state on the CPU between uses.
    offload: bool = False
    #: Where the model is when the adapter receives it.
    placement: Placement = Placement.DEVICE
    #: Only the mesh's first rank holds the right parameters and buffers. With `Placement.META`, that
    #: rank's model is on the CPU and only the others' are on the meta device.
    broadcast: bool = False
    #: How `Sharded.step` clips the gradients, if at all.
    clip: Clip | None = None
    #: The first scale of a dynamic loss scaler that halves on overflow and does not grow within a case.
    loss_scale: float | None = None
    #: Methods of the root, besides `forward`, that will be called through `Sharded.call`.
    forward_methods: tuple[str, ...] = ()
    #: Those of `units` whose parameters are DTensors, with other experts on each rank of an expert group.
    #: Their gradients already hold that whole group's tokens, and are due as a mean over all of `mesh`.
    expert_units: tuple[nn.Module, ...] = ()
    #: The ranks that hold the same experts, over which those units are sharded.
    expert_mesh: DeviceMesh | None = None

    def precision_of(self, unit: nn.Module) -> Precision:
        """The policy for `unit`: its own if it has one, and otherwise the model's."""
        return self.unit_precision.get(unit, self.precision)


class OptimizerFactory(Protocol):
    """Builds the case's optimizer. Call it once, where a user of the implementation would.

    Pass the wrapped module if there is one: the factory first does whatever the case does between
    wrapping and building the optimizer (a move, a cast, a forward). Named parameters are accepted too.
    """

    def __call__(
        self, source: nn.Module | Iterable[tuple[str, nn.Parameter]], /
    ) -> torch.optim.Optimizer: ...
