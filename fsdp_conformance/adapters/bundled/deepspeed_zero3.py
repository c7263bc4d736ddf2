"""DeepSpeed's ZeRO stage 3. It chooses its own units: every module that has parameters."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.adapters.interface import Adapter, RankContext, Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Plan
from fsdp_conformance.spec.errors import Unsupported
from fsdp_conformance.spec.features import BEHAVIOURS, Feature

_DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class DeepSpeedAdapter(Adapter):
    libraries = ("deepspeed",)
    redirect_cuda = True
    features = BEHAVIOURS | {
        Feature.NO_RESHARD,
        Feature.FULL_GRADS,
        Feature.CPU_OFFLOAD,
        Feature.MIXED_PRECISION,
        Feature.REDUCE_DTYPE,
        Feature.LOSS_SCALING,
        Feature.CLIPPING,
        Feature.HOST_INIT,
        Feature.PARAM_GROUPS,
        Feature.SHARDED_CHECKPOINT,
    }

    def preload(self) -> None:
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # the run is on `cpu` or `sim`
            os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed
        import deepspeed.runtime.zero.muon.muon_optimizer  # else each new rank does, and Inductor with it

        # Optional, and compiled on first use in every rank: more than a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.deepspeed = deepspeed

    def setup(self, context: RankContext) -> None:
        if context.device.type == "sim":
            from fsdp_conformance.adapters.bundled.deepspeed_sim import SimAccelerator

            self.deepspeed.accelerator.set_accelerator(SimAccelerator())

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": _clip_limit(plan),
            "zero_optimization": _zero_config(model, plan),
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        optimizer = make_optimizer(model)
        engine, *_ = self.deepspeed.initialize(
            model=model, optimizer=optimizer, config=config | _precision_config(plan)
        )
        return DeepSpeedSharded(self.deepspeed, engine, optimizer, plan)


def _clip_limit(plan: Plan) -> float:
    if plan.clip is None:
        return 0.0  # left out, it would be 1.0
    if plan.clip.norm_type != 2 or plan.clip.error_if_nonfinite:
        raise Unsupported("DeepSpeed clips by the 2-norm only, and has no error_if_nonfinite")
    return plan.clip.max_norm


def _zero_config(model: nn.Module, plan: Plan) -> dict[str, Any]:
    """DeepSpeed's sizes are absolute and suit billions of parameters, so scale them to the model's units."""
    units = plan.units or [module for module in model.modules() if not list(module.children())]
    unit = max(sum(p.numel() for p in module.parameters()) for module in units)
    config: dict[str, Any] = {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_prefetch_bucket_size": unit,
        "reduce_bucket_size": unit,
        "sub_group_size": unit,
    }
    if plan.reshard_after_forward:
        config |= {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 2 * unit}
    if plan.offload:
        config |= {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
        config["reduce_bucket_size"] = max(unit // 8, 1)  # this bucket stays on the device
    return config


def _precision_config(plan: Plan) -> dict[str, Any]:
    precision = plan.precision
    config: dict[str, Any] = {}
    if precision.param is torch.bfloat16:
        config["bf16"] = {"enabled": True}
    if precision.param is torch.float16:
        config["fp16"] = {"enabled": True, "loss_scale": 1.0}
    if plan.loss_scale is not None:
        if precision.param is not torch.float16:
            raise Unsupported("DeepSpeed scales the loss in float16 only")
        power = round(math.log2(plan.loss_scale))
        config["fp16"] |= {"loss_scale": 0, "initial_scale_power": power, "hysteresis": 1}
    if precision.reduce is not None:
        name = _DTYPE_NAMES[precision.reduce]
        config |= {"communication_data_type": name, "data_types": {"grad_accum_dtype": name}}
    return config


class DeepSpeedSharded(Sharded):
    module: Any

    def __init__(self, deepspeed: Any, engine: Any, optimizer: torch.optim.Optimizer, plan: Plan) -> None:
        self.deepspeed = deepspeed
        super().__init__(engine, optimizer, plan)

    def backward(self, loss: Tensor, *, retain_graph: bool = False) -> None:
        self.module.backward(loss, retain_graph=retain_graph)

    def step(self) -> float | None:
        self.module.step()
        return self.module.get_global_grad_norm()

    def zero_grad(self, *, set_to_none: bool = True) -> None:
        self.module.optimizer.zero_grad(set_to_none=set_to_none)

    def loss_scale(self) -> float:
        return float(self.module.optimizer.loss_scale)

    def full_state(self) -> Mapping[str, Tensor]:
        state = self.module.module.state_dict(keep_vars=True)
        return {name: self._whole(t) if isinstance(t, nn.Parameter) else t for name, t in state.items()}

    def full_grads(self) -> Mapping[str, Tensor | None]:
        named = self.module.module.named_parameters()
        return {name: self.deepspeed.utils.safe_get_full_grad(p) for name, p in named if self._trains(p)}

    def save(self, folder: Path) -> None:
        self.module.save_checkpoint(str(folder))

    def load(self, folder: Path) -> None:
        self.module.load_checkpoint(str(folder))

    def close(self) -> None:
        self.module.destroy()

    def _trains(self, parameter: nn.Parameter) -> bool:
        """Only the optimizer's parameters have a master copy and a gradient."""
        return self.module.optimizer.get_param_id(parameter) in self.module.optimizer.grad_position

    def _whole(self, parameter: nn.Parameter) -> Tensor:
        if self._trains(parameter):
            return self.deepspeed.utils.safe_get_full_fp32_param(parameter)
        with self.deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().to(torch.float32, copy=True)
