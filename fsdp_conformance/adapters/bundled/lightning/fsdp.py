"""Lightning's `FSDPStrategy`: through `Fabric` for the suites' own loops, and through `Trainer`."""

import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp.wrap import wrap

from fsdp_conformance.adapters.bundled.cuda_only import CudaOnlyAdapter
from fsdp_conformance.adapters.bundled.fsdp1 import FSDP1Adapter
from fsdp_conformance.adapters.bundled.lightning.options import strategy_options
from fsdp_conformance.adapters.interface import Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Plan, Wrapping
from fsdp_conformance.adapters.wrapping import wrap_by_hand
from fsdp_conformance.oracle.policies import Clip
from fsdp_conformance.spec.features import BEHAVIOURS, Feature
from fsdp_conformance.spec.refusals import Refusal

_FILE_NAME = "fabric.ckpt"


class LightningFSDPAdapter(CudaOnlyAdapter):
    libraries = ("lightning",)
    refusals = (*FSDP1Adapter.refusals, Refusal(ValueError, "requires a GPU accelerator"))
    features = BEHAVIOURS | {
        Feature.NO_RESHARD,
        Feature.NO_SYNC,
        Feature.CPU_OFFLOAD,
        Feature.MIXED_PRECISION,
        Feature.REDUCE_DTYPE,
        Feature.BUFFER_DTYPE,
        Feature.INPUT_CAST,
        Feature.CLIPPING,
        Feature.HOST_INIT,
        Feature.META_INIT,
        Feature.PARAM_GROUPS,
        Feature.SHARDED_CHECKPOINT,
        Feature.RESHARDING,
        Feature.LIGHTNING,
        Feature.LIGHTNING_OPTIONS,
    }

    def preload(self) -> None:
        import lightning

        self.lightning = lightning

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        from fsdp_conformance.adapters.bundled.lightning.cluster import hardware

        strategy = self.lightning.fabric.strategies.FSDPStrategy(
            state_dict_type="full", **strategy_options(plan)
        )
        fabric = self.lightning.Fabric(strategy=strategy, **hardware(plan.device, redirect_cuda=True))
        fabric.launch()
        with strategy.module_sharded_context():
            model = self.lightning_wrap(model, plan, strategy)
        module = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(make_optimizer(model))
        return FabricSharded(fabric, module, optimizer, plan)

    def lightning_strategy(self, plan: Plan, **options: Any) -> Any:
        return self.lightning.pytorch.strategies.FSDPStrategy(**strategy_options(plan) | options)

    def lightning_wrap(self, model: nn.Module, plan: Plan, strategy: Any) -> nn.Module:
        return wrap_by_hand(model, plan, wrap) if plan.wrapping is Wrapping.MANUAL else model


class FabricSharded(Sharded):
    def __init__(self, fabric: Any, module: nn.Module, optimizer: Any, plan: Plan) -> None:
        self.fabric = fabric
        super().__init__(module, optimizer, plan)

    def no_sync(self) -> AbstractContextManager[object]:
        return self.fabric.no_backward_sync(self.module)

    def backward(self, loss: Tensor, *, retain_graph: bool = False) -> None:
        self.fabric.backward(loss, retain_graph=retain_graph)

    def clip_grad_norm(self, clip: Clip) -> Tensor:
        return self.fabric.clip_gradients(
            self.module,
            self.optimizer,
            max_norm=clip.max_norm,
            norm_type=clip.norm_type,
            error_if_nonfinite=clip.error_if_nonfinite,
        )

    def full_state(self) -> Mapping[str, Tensor]:
        """Fabric gives a full state only as a file, which the first rank writes."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, _FILE_NAME)
            self.fabric.save(path, {"model": self.module})
            return torch.load(path, map_location="cpu")["model"] if self.fabric.is_global_zero else {}

    def save(self, folder: Path) -> None:
        self.fabric.save(folder / _FILE_NAME, {"model": self.module, "optimizer": self.optimizer})

    def load(self, folder: Path) -> None:
        self.fabric.load(folder / _FILE_NAME, {"model": self.module, "optimizer": self.optimizer})
