"""Hugging Face Accelerate, with either of PyTorch's engines under it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.adapters.bundled.fsdp1 import FSDP1Adapter
from fsdp_conformance.adapters.bundled.fsdp2 import FSDP2Adapter
from fsdp_conformance.adapters.bundled.hugging_face.environment import (
    HuggingFaceAdapter,
    check_distributed,
    forget_earlier_accelerators,
    name_unit_classes,
)
from fsdp_conformance.adapters.interface import Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Plan
from fsdp_conformance.oracle.policies import Clip
from fsdp_conformance.spec.errors import Unsupported
from fsdp_conformance.spec.features import BEHAVIOURS, Feature

_FEATURES = BEHAVIOURS | {
    Feature.NO_RESHARD,
    Feature.NO_SYNC,
    Feature.CPU_OFFLOAD,
    Feature.MIXED_PRECISION,
    Feature.REDUCE_DTYPE,
    Feature.INPUT_CAST,
    Feature.CLIPPING,
    Feature.HOST_INIT,
    Feature.PARAM_GROUPS,
    Feature.SHARDED_CHECKPOINT,
    Feature.TOKEN_LOSS,
    Feature.FINETUNING,
    Feature.EXPORT,
}


class _Accelerate(HuggingFaceAdapter):
    libraries = ("accelerate", "torch")

    def preload(self) -> None:
        import accelerate

        self.library = accelerate

    def _accelerator(self, plan: Plan, mixed_precision: str = "no", **options: Any) -> Any:
        forget_earlier_accelerators()
        plugin = self.library.FullyShardedDataParallelPlugin(
            auto_wrap_policy="TRANSFORMER_BASED_WRAP" if plan.units else "NO_WRAP",
            transformer_cls_names_to_wrap=name_unit_classes(plan),
            cpu_offload=plan.offload,
            state_dict_type="SHARDED_STATE_DICT",
            **options,
        )
        accelerator = self.library.Accelerator(fsdp_plugin=plugin, mixed_precision=mixed_precision)
        check_distributed(accelerator, plan)
        return accelerator


class AccelerateFSDP2(_Accelerate):
    features = _FEATURES | {Feature.BROADCAST_INIT, Feature.WHOLE_SHAPES}
    refusals = FSDP2Adapter.refusals

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        precision = plan.precision
        accelerator = self._accelerator(
            plan,
            "bf16" if precision.param is torch.bfloat16 else "no",
            fsdp_version=2,
            reshard_after_forward=plan.reshard_after_forward,
            mixed_precision_policy=MixedPrecisionPolicy(precision.param, precision.reduce_or_param),
            cpu_ram_efficient_loading=plan.broadcast,
        )
        prepared, optimizer = accelerator.prepare(model, make_optimizer(model))
        return AccelerateSharded(accelerator, prepared, optimizer, plan)


class AccelerateFSDP1(_Accelerate):
    features = _FEATURES | {Feature.BUFFER_DTYPE, Feature.BROADCAST_INIT}
    refusals = FSDP1Adapter.refusals

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        from torch.distributed.fsdp import MixedPrecision

        precision = plan.precision
        accelerator = self._accelerator(
            plan,
            fsdp_version=1,
            sharding_strategy="FULL_SHARD" if plan.reshard_after_forward else "SHARD_GRAD_OP",
            mixed_precision_policy=MixedPrecision(
                precision.param, precision.reduce, precision.buffer, cast_forward_inputs=True
            ),
            use_orig_params=True,
            sync_module_states=plan.broadcast,
            cpu_ram_efficient_loading=False,
        )
        wrapped = accelerator.prepare(model)
        return AccelerateSharded(accelerator, wrapped, accelerator.prepare(make_optimizer(wrapped)), plan)


class AccelerateSharded(Sharded):
    def __init__(self, accelerator: Any, module: nn.Module, optimizer: Any, plan: Plan) -> None:
        self.accelerator = accelerator
        super().__init__(module, optimizer, plan)

    def no_sync(self) -> AbstractContextManager[object]:
        return self.accelerator.no_sync(self.module)

    def backward(self, loss: Tensor, *, retain_graph: bool = False) -> None:
        self.accelerator.backward(loss, retain_graph=retain_graph)

    def clip_grad_norm(self, clip: Clip) -> Tensor:
        if clip.error_if_nonfinite:
            raise Unsupported("Accelerator.clip_grad_norm_ has no error_if_nonfinite")
        norm = self.accelerator.clip_grad_norm_(self.module.parameters(), clip.max_norm, clip.norm_type)
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    def step_on_tokens(self, microbatches: Sequence[Mapping[str, Tensor]], loss_divisor: int) -> object:
        """Accelerate's recipe for accumulating over samples of unequal length."""
        accelerator, steps = self.accelerator, len(microbatches)
        tokens = accelerator.gather(sum(batch["labels"].ne(-100).sum() for batch in microbatches)).sum()
        accelerator.gradient_accumulation_steps, accelerator.step = steps, 0
        for batch in microbatches:
            with accelerator.accumulate(self.module):
                loss = self(**batch, num_items_in_batch=tokens)["loss"]
                accelerator.backward(loss * steps * accelerator.num_processes)
        accelerator.gradient_accumulation_steps = 1
        return self.step()

    def full_state(self) -> Mapping[str, Tensor]:
        state = self.accelerator.get_state_dict(self.module)
        return state if self.accelerator.is_main_process else {}  # It promises nothing on the others.

    def save(self, folder: Path) -> None:
        self.accelerator.save_state(str(folder))

    def load(self, folder: Path) -> None:
        self.accelerator.load_state(str(folder))

    def recover(self) -> None:
        if hasattr(type(self.module), "reset_iter_state"):
            self.module.reset_iter_state()  # type: ignore[operator]

    def close(self) -> None:
        self.accelerator.free_memory()
