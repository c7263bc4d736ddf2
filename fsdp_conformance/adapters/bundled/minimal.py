"""The adapter for the one-file engine, and the shortest that an adapter can be."""

import importlib
from collections.abc import Mapping

from torch import Tensor, nn

from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Plan
from fsdp_conformance.imports.own_packages import engine_module

minimal = importlib.import_module(f"{engine_module()}.minimal")


class MinimalAdapter(Adapter):
    libraries = ("fsdp-conformance",)
    features = frozenset()  # only `core`

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        for unit in (*plan.units, model):
            minimal.fully_shard(unit, plan.mesh.get_group())
        return MinimalSharded(model, make_optimizer(model), plan)


class MinimalSharded(Sharded):
    def full_state(self) -> Mapping[str, Tensor]:
        return minimal.full_state_dict(self.module)
