"""What a case can choose about a trial. The defaults need no optional feature."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import nn

from fsdp_conformance.adapters.plan import Placement, Wrapping
from fsdp_conformance.oracle.optimizers import MOMENTUM_SGD, OptimizerRecipe
from fsdp_conformance.oracle.policies import Clip, Precision
from fsdp_conformance.oracle.workload import Workload, is_callable
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.trial.drop_in import DropIn


class Units(Enum):
    """Ways to choose units without naming them. The root is always one."""

    ROOT = "root"
    #: What the model suggests.
    NESTED = "nested"
    EVERY_MODULE = "every_module"


#: feature -> its fields of `Setup`. A case that only trains is as valid without them.
OPTIONAL_FIELDS = {
    Feature.FROZEN.value: {"frozen"},
    Feature.COMPILE.value: {"compile"},
    Feature.CPU_OFFLOAD.value: {"offload"},
    Feature.HYBRID.value: {"replicas"},
    Feature.CLIPPING.value: {"clip"},
    Feature.NO_RESHARD.value: {"reshard_after_forward"},
    Feature.MIXED_PRECISION.value: {"precision", "unit_precision", "raw_inputs"},
}


@dataclass(frozen=True)
class Setup:
    """The keywords of `FSDPTest.start`. Fields without a comment go into the adapter's `Plan` as they are."""

    #: One of `Units`, the names of submodules, or the least number of parameters in a unit.
    units: Units | Sequence[str] | int = Units.NESTED
    reshard_after_forward: bool = True
    precision: Precision = Precision()
    #: By unit name.
    unit_precision: Mapping[str, Precision] = field(default_factory=dict)
    #: Leave the inputs in float32, for the implementation to cast.
    raw_inputs: bool = False
    offload: bool = False
    placement: Placement = Placement.DEVICE
    broadcast: bool = False
    clip: Clip | None = None
    loss_scale: float | None = None
    forward_methods: tuple[str, ...] = ()
    #: How many copies of each shard there are. Any number, 1 too, gives a two-dimensional mesh.
    replicas: int | None = None
    #: Splits the world into groups of ranks that train apart.
    groups: tuple[tuple[int, ...], ...] = ()
    #: How many ranks share each batch; the model's `parallelize(mesh)` splits it between them.
    tensor_parallel: int | None = None
    optimizer: OptimizerRecipe = MOMENTUM_SGD
    #: Parameters, or modules, that are frozen before wrapping.
    frozen: tuple[str, ...] = ()
    #: Applied to the model before wrapping, and to the oracle's.
    prepare: Callable[[nn.Module], object] = lambda model: None
    #: Applied to the wrapped model before its optimizer is built.
    after_wrap: Callable[[nn.Module], object] | None = None
    #: The dtype that the model is cast to after wrapping.
    cast: torch.dtype | None = None
    compile: bool = False
    #: Another number gives other initial weights.
    variant: int = 0
    #: One of PyTorch's APIs, to drive the implementation through in its adapter's place.
    through: DropIn | None = None
    #: How many ranks share each batch's sequence, by the model's `split_context(mesh)`.
    context_parallel: int | None = None
    #: Over how many ranks the model's `distribute_experts(mesh)` deals out the units that it returns.
    expert_parallel: int | None = None

    @property
    def precisions(self) -> list[Precision]:
        return [self.precision, *self.unit_precision.values()]

    @property
    def low_dtypes(self) -> set[torch.dtype]:
        used = {dtype for p in self.precisions for dtype in (p.param, p.reduce, p.buffer, p.output)}
        return {dtype for dtype in used if dtype is not None and dtype.itemsize <= 2}

    @property
    def wrapping(self) -> Wrapping:
        if isinstance(self.units, int):
            return Wrapping.SIZE
        return Wrapping.POLICY if isinstance(self.units, Units) else Wrapping.MANUAL

    def features(self) -> list[Feature]:
        late = self.placement is Placement.MOVED_AFTER or self.cast or self.after_wrap
        needs = {
            Feature.NO_RESHARD: not self.reshard_after_forward,
            Feature.MIXED_PRECISION: any(p.param for p in self.precisions),
            Feature.REDUCE_DTYPE: any(p.reduce not in (None, p.param) for p in self.precisions),
            Feature.BUFFER_DTYPE: any(p.buffer for p in self.precisions),
            Feature.OUTPUT_DTYPE: any(p.output for p in self.precisions),
            Feature.UNIT_PRECISION: self.unit_precision,
            Feature.INPUT_CAST: self.raw_inputs,
            Feature.CPU_OFFLOAD: self.offload,
            Feature.HOST_INIT: self.placement is Placement.HOST,
            Feature.META_INIT: self.placement is Placement.META,
            Feature.LATE_CHANGES: late,
            Feature.BROADCAST_INIT: self.broadcast,
            Feature.CLIPPING: self.clip,
            Feature.LOSS_SCALING: self.loss_scale,
            Feature.FORWARD_METHODS: self.forward_methods,
            Feature.HYBRID: self.replicas,
            Feature.SUBGROUPS: self.groups,
            Feature.TENSOR_PARALLEL: self.tensor_parallel,
            Feature.CONTEXT_PARALLEL: self.context_parallel,
            Feature.EXPERTS: self.expert_parallel,
            Feature.FROZEN: self.frozen,
            Feature.COMPILE: self.compile,
        }
        api = [] if self.through is None else [self.through.feature]
        return [feature for feature, needed in needs.items() if needed] + api

    def unit_names(self, workload: Workload) -> tuple[str, ...]:
        """Innermost first, and otherwise in the model's own order."""
        model = workload.model
        if isinstance(self.units, int):
            chosen = _by_size(model, "", self.units)[0]
        elif self.units is Units.EVERY_MODULE:
            chosen = _by_size(model, "", 0)[0]
        elif isinstance(self.units, Units):
            chosen = list(workload.unit_names()) if self.units is Units.NESTED else []
        else:
            chosen = list(self.units)
        return tuple(sorted(chosen, key=lambda name: -name.count(".")))


def names_under(prefixes: Sequence[str], names: Sequence[str]) -> list[str]:
    """The parameter names that are, or lie inside, one of `prefixes`. The empty prefix is the root."""
    return [n for n in names if any(not p or n == p or n.startswith(f"{p}.") for p in prefixes)]


def _by_size(module: nn.Module, name: str, threshold: int) -> tuple[list[str], int]:
    """The units at or below `module`, and how many parameters they leave to the enclosing unit."""
    units: list[str] = []
    remaining = sum(parameter.numel() for parameter in module.parameters(recurse=False))
    for key, child in module.named_children():
        inner, left = _by_size(child, f"{name}.{key}" if name else key, threshold)
        units, remaining = units + inner, remaining + left
    if name and is_callable(module) and remaining >= threshold:
        return [*units, name], 0
    return units, remaining
