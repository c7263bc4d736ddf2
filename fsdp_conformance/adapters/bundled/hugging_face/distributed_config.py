"""Transformers' own FSDP2: `from_pretrained(distributed_config=DistributedConfig(fsdp_size=…))`."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fsdp_conformance.adapters.bundled.fsdp2 import FSDP2Adapter, FSDP2Sharded
from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Plan
from fsdp_conformance.spec.features import BEHAVIOURS, Feature


class DistributedConfigAdapter(Adapter):
    libraries = ("transformers", "torch")
    default_group_needs_cpu_backend = True
    dtypes = frozenset({torch.bfloat16})
    # On one rank it leaves the model as it is.
    world_sizes = frozenset(range(2, 9))
    refusals = FSDP2Adapter.refusals
    features = BEHAVIOURS | {
        Feature.FULL_GRADS,
        Feature.NO_RESHARD,
        Feature.NO_SYNC,
        Feature.CPU_OFFLOAD,
        Feature.MIXED_PRECISION,
        Feature.INPUT_CAST,
        Feature.CLIPPING,
        Feature.PARAM_GROUPS,
        Feature.HYBRID,
        Feature.WHOLE_SHAPES,
    }

    def preload(self) -> None:
        from fsdp_conformance.adapters.bundled.hugging_face import pretrained

        self.library = pretrained

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard

        prefix = self.library.PREFIX
        # Its plan must name some module, and cannot tell the numbered layers of a list apart.
        units = [prefix + name for name, module in model.named_modules() if module in plan.units]
        names = [replace_layer_number_by_wildcard(name) for name in units or [prefix.rstrip(".")]]
        style = "free_full_weight" if plan.reshard_after_forward else "keep_full_weight"
        shards = plan.mesh["shard"].size()
        loaded = self.library.load_sharded(
            model,
            fsdp_size=shards,
            dp_replicate_size=plan.mesh.size() // shards,
            fsdp_plan=dict.fromkeys(names, style),
            fsdp_cpu_offload=plan.offload,
            fsdp_mixed_precision=plan.precision.param is not None,
        )
        return LoadedSharded(loaded, make_optimizer(loaded), plan)


class LoadedSharded(FSDP2Sharded):
    def full_state(self) -> Mapping[str, Tensor]:
        from transformers.distributed import gather_full_state_dict

        return {name.partition(".")[2]: t for name, t in gather_full_state_dict(self.module).items()}

    def full_grads(self) -> Mapping[str, Tensor | None]:
        return {name.partition(".")[2]: gradient for name, gradient in super().full_grads().items()}
