"""YaFSDP's `fully_shard`, which gathers into two buffers and reduces from one."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fsdp_conformance.adapters.bundled.fsdp2 import FSDP2Sharded
from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Plan
from fsdp_conformance.spec.features import BEHAVIOURS, Feature
from fsdp_conformance.spec.limits import Limit


class YaFSDPAdapter(Adapter):
    libraries = ("ya-fsdp",)
    limits = frozenset({Limit.NO_NESTED_UNITS, Limit.FOREACH_STEPS_ONLY})
    features = BEHAVIOURS | {
        Feature.FULL_GRADS,
        Feature.NO_RESHARD,
        Feature.MIXED_PRECISION,
        Feature.REDUCE_DTYPE,
        Feature.INPUT_CAST,
        Feature.CLIPPING,
        Feature.PARAM_GROUPS,
        Feature.SUBGROUPS,
    }

    def preload(self) -> None:
        import ya_fsdp

        self.library = ya_fsdp

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        precision = plan.precision
        policy = self.library.MixedPrecisionPolicy(
            precision.param, precision.reduce_or_param, cast_forward_inputs=True
        )
        for unit in dict.fromkeys((*_units(model, plan), model)):
            self.library.fully_shard(
                unit, mesh=plan.mesh, reshard_after_forward=plan.reshard_after_forward, mp_policy=policy
            )
        return YaFSDPSharded(model, make_optimizer(model), plan)


def _units(model: nn.Module, plan: Plan) -> list[nn.Module]:
    """A unit with parameters cannot contain another, so what the root would keep becomes units too."""
    units = list(dict.fromkeys(_side_by_side(model, plan)))
    added = [parameter for unit in units if unit not in plan.units for parameter in unit.parameters()]
    # Nobody asked to part a tied weight, and only one unit for the whole model keeps it together.
    return units if len(set(added)) == len(added) else []


def _side_by_side(module: nn.Module, plan: Plan) -> Iterator[nn.Module]:
    is_called = type(module).forward is not nn.Module.forward
    has_units = any(unit is not module and unit in plan.units for unit in module.modules())
    has_its_own = any(True for _ in module.parameters(recurse=False))
    if is_called and (has_its_own or not has_units):
        if any(True for _ in module.parameters()):
            yield module
        return
    for child in module.children():
        yield from _side_by_side(child, plan)


class YaFSDPSharded(FSDP2Sharded):
    def _whole(self, tensor: Any) -> Tensor:
        # Its shards are no DTensors, but a gradient norm is one.
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
