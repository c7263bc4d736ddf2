"""FairScale's `FullyShardedDataParallel`, with its default of one flat parameter for each unit."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.adapters.bundled.cuda_only import CudaOnlyAdapter
from fsdp_conformance.adapters.interface import Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Plan
from fsdp_conformance.adapters.wrapping import wrap_by_hand
from fsdp_conformance.oracle.policies import Clip
from fsdp_conformance.spec.errors import Unsupported
from fsdp_conformance.spec.features import BEHAVIOURS, Feature
from fsdp_conformance.spec.refusals import Refusal


class FairScaleAdapter(CudaOnlyAdapter):
    libraries = ("fairscale",)
    refusals = (Refusal(AssertionError, "expects all parameters to have same requires_grad"),)
    features = BEHAVIOURS | {
        Feature.NO_RESHARD,
        Feature.NO_SYNC,
        Feature.CPU_OFFLOAD,
        Feature.MIXED_PRECISION,
        Feature.REDUCE_DTYPE,
        Feature.BUFFER_DTYPE,
        Feature.INPUT_CAST,
        Feature.LOSS_SCALING,
        Feature.CLIPPING,
        Feature.LOAD_STATE,
        Feature.LOCAL_STATE,
        Feature.SHARDED_CHECKPOINT,
        Feature.SUBGROUPS,
    }

    def preload(self) -> None:
        from fairscale.nn import FullyShardedDataParallel

        self.wrapper = FullyShardedDataParallel

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        precision, group = plan.precision, plan.mesh.get_group()
        if precision.reduce not in (None, precision.param, torch.float32):
            raise Unsupported("FairScale reduces in the parameter dtype or in float32")
        mixed = precision.param not in (None, torch.float32)
        wrap = partial(
            self.wrapper,
            process_group=group,
            process_group_reduce_scatter=group,
            reshard_after_forward=plan.reshard_after_forward,
            mixed_precision=mixed,
            compute_dtype=precision.param,
            fp32_reduce_scatter=mixed and precision.reduce is torch.float32,
            buffer_dtype=precision.buffer or torch.float32,
            move_params_to_cpu=plan.offload,
            compute_device=plan.device,
            bucket_cap_mb=0,  # a bucket of the default 25 MB would outweigh the cases' models
        )
        wrapped = wrap_by_hand(model.cpu() if plan.offload else model, plan, wrap)
        return FairScaleSharded(wrapped, make_optimizer(wrapped), plan)


class FairScaleSharded(Sharded):
    module: Any

    def no_sync(self) -> AbstractContextManager[object]:
        return self.module.no_sync()

    def clip_grad_norm(self, clip: Clip) -> Tensor:
        if clip.error_if_nonfinite:
            raise Unsupported("FairScale's clip_grad_norm_ has no error_if_nonfinite")
        return self.module.clip_grad_norm_(clip.max_norm, clip.norm_type)

    def make_scaler(self, initial_scale: float) -> Any:
        from fairscale.optim.grad_scaler import ShardedGradScaler

        return ShardedGradScaler(init_scale=initial_scale, process_group=self.plan.mesh.get_group())

    def full_state(self) -> Mapping[str, Tensor]:
        return self.module.state_dict()

    def load_full_state(self, state: Mapping[str, Tensor]) -> None:
        self.module.load_state_dict(dict(state))

    def local_state(self) -> object:
        return copy.deepcopy(self.module.local_state_dict())

    def load_local_state(self, state: Any) -> None:
        self.module.load_local_state_dict(state)

    def save(self, folder: Path) -> None:
        torch.save((self.module.local_state_dict(), self.optimizer.state_dict()), self._own_file(folder))

    def load(self, folder: Path) -> None:
        model, optimizer = torch.load(self._own_file(folder), map_location="cpu")
        self.module.load_local_state_dict(model)
        self.optimizer.load_state_dict(optimizer)

    def _own_file(self, folder: Path) -> Path:
        return folder / f"shard{self.plan.mesh.get_local_rank()}.pt"
