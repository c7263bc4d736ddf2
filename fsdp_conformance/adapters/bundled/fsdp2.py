"""PyTorch's `fully_shard`. For a drop-in fork, subclass `FSDP2Adapter` and set `api_modules`."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as torch_state
from torch.distributed.tensor import DTensor

from fsdp_conformance.adapters.groups import background_group
from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.adapters.namespace import Namespace
from fsdp_conformance.adapters.plan import OptimizerFactory, Placement, Plan
from fsdp_conformance.oracle.policies import Clip
from fsdp_conformance.spec.features import Feature, features_in_spec
from fsdp_conformance.spec.refusals import Refusal

_FULL = torch_state.StateDictOptions(full_state_dict=True)


class FSDP2Adapter(Adapter):
    """An adapter for FSDP2's API. For a fork, subclass it and set `libraries` and `api_modules`."""

    libraries: tuple[str, ...] = ("torch",)
    api_modules: tuple[str, ...] = ("torch.distributed.fsdp",)
    log_switch: Mapping[str, str] = {"TORCH_LOGS": "+fsdp"}
    offload_needs_cpu_backend = True  # for the norms and checks of offloaded DTensors
    # Vendors' subclasses inherit this, so it never grows.
    features = features_in_spec(1) - {
        Feature.BUFFER_DTYPE,
        Feature.BROADCAST_INIT,
        Feature.FSDP1_API,
        Feature.LIGHTNING,
        Feature.LIGHTNING_OPTIONS,
    }
    refusals: tuple[Refusal, ...] = (
        Refusal(ValueError, "doesn't support scalar parameters"),
        Refusal(ValueError, "is shared with a parameter already managed by another FSDP group"),
        Refusal(RuntimeError, "parameters should be materialized on CPU when enabling CPU offloading"),
    )

    def preload(self) -> None:
        self.api: Any = Namespace(self.api_modules)

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        api = self.api
        for unit in (*plan.units, model):
            self._shard_unit(unit, self._options(unit, model, plan))
        for experts in plan.expert_units:
            experts.set_gradient_divide_factor(plan.mesh.size())  # type: ignore[operator]
        for method in plan.forward_methods:
            api.register_fsdp_forward_method(model, method)
        if plan.placement is Placement.META:
            materialize(model, plan)
        return FSDP2Sharded(model, make_optimizer(model), plan)

    def _shard_unit(self, unit: nn.Module, options: dict[str, Any]) -> None:
        self.api.fully_shard(unit, **options)

    def _options(self, unit: nn.Module, model: nn.Module, plan: Plan) -> dict[str, Any]:
        api, precision = self.api, plan.precision_of(unit)
        output = precision.output if unit is model else None
        # A unit in full precision must ask for it, or its inputs stay in its neighbour's dtype.
        param = precision.param or (torch.float32 if plan.unit_precision else None)
        return {
            "mesh": plan.expert_mesh if unit in plan.expert_units else plan.mesh,
            "reshard_after_forward": plan.reshard_after_forward,
            "mp_policy": api.MixedPrecisionPolicy(param, precision.reduce_or_param, output),
            "offload_policy": api.CPUOffloadPolicy(plan.device.type != "cpu")
            if plan.offload
            else api.OffloadPolicy(),
        }


class TorchFSDP2Adapter(FSDP2Adapter):
    """What `torch-fsdp2` names: with the features of the newest spec."""

    features = FSDP2Adapter.features | (features_in_spec(2) - features_in_spec(1))
    refusals = (
        *FSDP2Adapter.refusals,
        Refusal(NotImplementedError, "does not support gradients sharded unevenly"),
        Refusal(NotImplementedError, "does not support non-contiguous parameters"),
    )


def materialize(model: nn.Module, plan: Plan) -> None:
    """The documented way from the meta device for models of DTensors: allocate, then reset in place."""
    model.to_empty(device="cpu" if plan.offload else plan.device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(plan.device))  # only parameters are offloaded
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]


class TorchCheckpoints(Sharded):
    """Checkpoints through `torch.distributed.checkpoint`, for any model that it knows."""

    def save(self, folder: Path) -> None:
        dcp.save(self._sharded_state(), checkpoint_id=folder, process_group=self._group())

    def start_save(self, folder: Path) -> Callable[[], object]:
        group = background_group(self.plan.mesh)
        saving: Any = dcp.async_save(self._sharded_state(), checkpoint_id=folder, process_group=group)
        return saving.result

    def load(self, folder: Path) -> None:
        state = self._sharded_state()
        dcp.load(state, checkpoint_id=folder, process_group=self._group())
        torch_state.set_state_dict(
            self.module, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    def _sharded_state(self) -> dict[str, Any]:
        model, optimizer = torch_state.get_state_dict(self.module, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def _whole(self, tensor: Any) -> Tensor:
        # An offloaded shard goes to the device first, as the mesh's backend may take nothing else.
        on_device: Any = tensor.to(self.plan.device) if isinstance(tensor, DTensor) else None
        return tensor if on_device is None else on_device.full_tensor()

    def _group(self) -> Any:
        """A checkpoint is coordinated by all the ranks that train the model."""
        mesh = self.plan.mesh
        return mesh.get_group() if mesh.ndim == 1 and mesh._get_root_mesh() == mesh else None


class FSDP2Sharded(TorchCheckpoints):
    module: Any

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.module.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self.module.set_requires_gradient_sync(True)

    def clip_grad_norm(self, clip: Clip) -> Tensor:
        parameters = list(self.module.parameters())
        if len({getattr(parameter, "device_mesh", None) for parameter in parameters}) > 1:
            return self._clip_over_meshes(clip)
        return self._whole(
            nn.utils.clip_grad_norm_(parameters, clip.max_norm, clip.norm_type, clip.error_if_nonfinite)
        )

    def _clip_over_meshes(self, clip: Clip) -> Tensor:
        """PyTorch's function takes one mesh at a time, so users call its two halves for each."""
        by_mesh = defaultdict(list)
        for parameter in self.module.parameters():
            if parameter.grad is not None:
                by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        if not by_mesh:  # as PyTorch's function does
            return torch.zeros(())
        norms = [
            self._whole(
                nn.utils.get_total_norm([p.grad for p in group], clip.norm_type, clip.error_if_nonfinite)
            )
            for group in by_mesh.values()
        ]
        total = torch.linalg.vector_norm(torch.stack(norms), clip.norm_type)
        for group in by_mesh.values():
            nn.utils.clip_grads_with_norm_(group, clip.max_norm, total)
        return total

    def make_scaler(self, initial_scale: float) -> Any:
        return torch.amp.GradScaler(self.plan.device.type, init_scale=initial_scale)

    def recover(self) -> None:
        if hasattr(self.module, "reset_iter_state"):  # torch 2.11 has none
            self.module.reset_iter_state()

    def full_state(self) -> Mapping[str, Tensor]:
        return {name: self._whole(tensor) for name, tensor in self.module.state_dict().items()}

    def full_grads(self) -> Mapping[str, Tensor | None]:
        named = self.module.named_parameters()
        return {name: None if p.grad is None else self._whole(p.grad) for name, p in named}

    def load_full_state(self, state: Mapping[str, Tensor]) -> None:
        torch_state.set_model_state_dict(self.module, dict(state), options=_FULL)

    def local_state(self) -> object:
        return copy.deepcopy(self.module.state_dict())

    def load_local_state(self, state: Any) -> None:
        self.module.load_state_dict(state)

    def full_optimizer_state(self) -> Mapping[str, Any]:
        return torch_state.get_optimizer_state_dict(self.module, self.optimizer, options=_FULL)

    def load_full_optimizer_state(self, state: Mapping[str, Any]) -> None:
        torch_state.set_optimizer_state_dict(self.module, self.optimizer, dict(state), options=_FULL)
