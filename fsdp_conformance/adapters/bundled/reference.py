"""The adapter for this project's own engine, through its `fully_shard`."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fsdp_conformance.adapters.bundled.lightning.options import strategy_options
from fsdp_conformance.adapters.groups import background_group
from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.adapters.namespace import Namespace
from fsdp_conformance.adapters.plan import OptimizerFactory, Placement, Plan, Wrapping
from fsdp_conformance.adapters.wrapping import wrap_by_hand
from fsdp_conformance.imports.own_packages import engine_module
from fsdp_conformance.oracle.policies import Clip
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.spec.refusals import Refusal

#: Claimed only where it can be judged, so that `gate --profile all` passes without the extra.
_LIGHTNING = {Feature.LIGHTNING, Feature.LIGHTNING_OPTIONS}


def api_of(engine: str) -> tuple[str, ...]:
    return (f"{engine}.fsdp", f"{engine}.fsdp.wrap", f"{engine}.fsdp.sharded_grad_scaler", engine)


class ReferenceSharded(Sharded):
    module: Any

    def __init__(self, engine: ModuleType, module: nn.Module, optimizer: Optimizer, plan: Plan) -> None:
        self.engine = engine
        super().__init__(module, optimizer, plan)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.module.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self.module.set_requires_gradient_sync(True)

    def clip_grad_norm(self, clip: Clip) -> Tensor:
        return self.module.clip_grad_norm_(clip.max_norm, clip.norm_type, clip.error_if_nonfinite)

    def make_scaler(self, initial_scale: float) -> Any:
        return self.engine.ShardedGradScaler(self.plan.device.type, init_scale=initial_scale)

    def full_state(self) -> Mapping[str, Tensor]:
        return self.engine.full_state_dict(self.module)

    def load_full_state(self, state: Mapping[str, Tensor]) -> None:
        self.engine.load_full_state_dict(self.module, state)

    def full_grads(self) -> Mapping[str, Tensor | None]:
        return self.engine.full_gradients(self.module)

    def local_state(self) -> object:
        return self.engine.local_state_dict(self.module)

    def load_local_state(self, state: Any) -> None:
        self.engine.load_local_state_dict(self.module, state)

    def full_optimizer_state(self) -> Mapping[str, Any]:
        return self.engine.full_optimizer_state_dict(self.module, self.optimizer)

    def load_full_optimizer_state(self, state: Mapping[str, Any]) -> None:
        self.engine.load_full_optimizer_state_dict(self.module, self.optimizer, state)

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(folder, self.module, self.optimizer)

    def start_save(self, folder: Path) -> Callable[[], object]:
        group = background_group(self.plan.mesh)
        return self.engine.start_checkpoint(folder, self.module, self.optimizer, process_group=group).result

    def load(self, folder: Path) -> None:
        self.engine.load_checkpoint(folder, self.module, self.optimizer)


class ReferenceAdapter(Adapter):
    name = "reference"
    libraries = ("fsdp-conformance",)
    features = frozenset(Feature) - (set() if find_spec("lightning") else _LIGHTNING)
    refusals = (
        Refusal("RankDivergenceError", "The ranks have diverged"),
        Refusal(RuntimeError, "holds parameters from before fully_shard"),
        Refusal(NotImplementedError, "does not support gradients sharded unevenly"),
        Refusal(ValueError, "for which the process group has no backend"),
    )
    api_modules: tuple[str, ...] = api_of(engine_module())
    offload_needs_cpu_backend = True  # for PyTorch's norms and checks of offloaded DTensors
    log_switch: Mapping[str, str] = {"REFERENCE_FSDP_LOG": "1"}

    @property
    def engine(self) -> ModuleType:
        return importlib.import_module(self.api_modules[0].removesuffix(".fsdp"))

    def preload(self) -> None:
        Namespace(self.api_modules)

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        engine = self.engine
        # Before a broadcast only some ranks are on the meta device, and a DTensor's random draw needs all.
        initializes = plan.placement is Placement.META and not plan.broadcast
        for unit in (*plan.units, model):
            precision = plan.precision_of(unit)
            engine.fully_shard(
                unit,
                mesh=plan.expert_mesh if unit in plan.expert_units else plan.mesh,
                reshard_after_forward=plan.reshard_after_forward and (None if unit is model else True),
                mp_policy=engine.MixedPrecisionPolicy(
                    param_dtype=precision.param,
                    reduce_dtype=precision.reduce_or_param,
                    buffer_dtype=precision.buffer,
                    output_dtype=precision.output if unit is model or unit in plan.unit_precision else None,
                ),
                offload_policy=engine.CPUOffloadPolicy() if plan.offload else None,
                param_init_fn=engine.reset_parameters if initializes else None,
                sync_module_states=plan.broadcast,
            )
        for experts in plan.expert_units:
            experts.set_gradient_divide_factor(plan.mesh.size())  # type: ignore[operator]
        for method in plan.forward_methods:
            engine.register_fsdp_forward_method(model, method)
        return ReferenceSharded(engine, model, make_optimizer(model), plan)

    def lightning_strategy(self, plan: Plan, **options: Any) -> Any:
        from fsdp_conformance.adapters.bundled.lightning.reference_strategy import ReferenceStrategy

        return ReferenceStrategy(self.engine, **strategy_options(plan) | options)

    def lightning_wrap(self, model: nn.Module, plan: Plan, strategy: Any) -> nn.Module:
        return wrap_by_hand(model, plan, self.engine.wrap) if plan.wrapping is Wrapping.MANUAL else model
