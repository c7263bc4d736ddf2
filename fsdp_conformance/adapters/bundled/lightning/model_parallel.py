"""Lightning's `ModelParallelStrategy`, under which the user's `configure_model` applies FSDP2."""

from typing import Any

from torch import nn

from fsdp_conformance.adapters.bundled.fsdp2 import FSDP2Adapter
from fsdp_conformance.adapters.plan import Plan
from fsdp_conformance.spec.features import Feature


class ModelParallelAdapter(FSDP2Adapter):
    """Outside the `Trainer` this is `torch-fsdp2`, so it claims only what Lightning's cases need."""

    libraries = ("lightning", "torch")
    features = frozenset({Feature.LIGHTNING, Feature.MIXED_PRECISION, Feature.SHARDED_CHECKPOINT})

    def preload(self) -> None:
        from lightning.pytorch.strategies import ModelParallelStrategy

        super().preload()
        self.strategy = ModelParallelStrategy

    def lightning_strategy(self, plan: Plan, **options: Any) -> Any:
        return self.strategy(plan.mesh.size(), tensor_parallel_size=1, save_distributed_checkpoint=False)

    def lightning_wrap(self, model: nn.Module, plan: Plan, strategy: Any) -> nn.Module:
        policy = self.api.MixedPrecisionPolicy(plan.precision.param, plan.precision.reduce_or_param)
        for unit in (*plan.units, model):
            self.api.fully_shard(unit, mesh=strategy.device_mesh["data_parallel"], mp_policy=policy)
        return model
