"""NVIDIA's Megatron-FSDP, which takes its units as classes, and the experimental engine beside it."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from fsdp_conformance.adapters.bundled.cuda_only import CudaOnlyAdapter
from fsdp_conformance.adapters.interface import Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Placement, Plan
from fsdp_conformance.spec.features import BEHAVIOURS, Feature


@cache
def _mesh_with_tensor_dimension(device_type: str, size: int) -> DeviceMesh:
    """It requires that dimension, if only of size 1. Cached, because process groups are never freed."""
    return init_device_mesh(device_type, (size, 1), mesh_dim_names=("shard", "tensor"))


def _cast_for_compute(model: nn.Module, plan: Plan) -> None:
    """It computes in the dtype that it is given."""
    if plan.precision.param is not None:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(plan.precision.param)


class MegatronAdapter(CudaOnlyAdapter):
    """With a plain optimizer, and the calls around its step that `MegatronFSDP` asks for."""

    libraries = ("megatron-fsdp",)
    features = BEHAVIOURS | {
        Feature.MIXED_PRECISION,
        Feature.REDUCE_DTYPE,
        Feature.HOST_INIT,
        Feature.META_INIT,
        Feature.PARAM_GROUPS,
        Feature.LOCAL_STATE,
    }

    def preload(self) -> None:
        import megatron_fsdp

        self.library = megatron_fsdp

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        wrapped = self._wrap(model, plan)
        return MegatronSharded(wrapped, make_optimizer(wrapped.module), plan)

    def _wrap(self, model: nn.Module, plan: Plan) -> Any:
        precision = plan.precision
        _cast_for_compute(model, plan)
        mesh = _mesh_with_tensor_dimension(plan.device.type, plan.mesh.size())
        units = plan.units or (model,)
        unit = max(sum(p.numel() for p in module.parameters()) for module in units)
        wrapped = self.library.fully_shard_model(
            model,
            device_mesh=mesh,
            expt_device_mesh=mesh,  # for parameters with ".experts." in their names
            dp_shard_dim="shard",
            tp_dim="tensor",
            fsdp_unit_modules=list(dict.fromkeys(map(type, units))),
            device=plan.device,
            init_model_with_meta_device=plan.placement is Placement.META,
            mixed_precision_policy=self.library.MixedPrecisionPolicy(main_grads_dtype=precision.reduce),
        )
        # What its own estimate of two units would give, had it no floor of a billion elements.
        wrapped.suggested_RS_queue_capacity, wrapped.suggested_AG_prefetch_size = 2 * unit, unit
        return wrapped


class MegatronOptimizerAdapter(MegatronAdapter):
    """With `fully_shard_optimizer`, which makes those calls itself and prepares checkpoints."""

    features = MegatronAdapter.features | {Feature.SHARDED_CHECKPOINT}

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        wrapped = self._wrap(model, plan)
        optimizer = self.library.fully_shard_optimizer(make_optimizer(wrapped.module))
        return MegatronOptimizerSharded(wrapped, optimizer, plan)


class MegatronExperimentalAdapter(CudaOnlyAdapter):
    """`megatron_fsdp.experimental`: a second engine in the same package, shaped like `fully_shard`."""

    libraries = ("megatron-fsdp",)
    features = BEHAVIOURS | {Feature.MIXED_PRECISION, Feature.PARAM_GROUPS}

    def preload(self) -> None:
        from megatron_fsdp import experimental

        self.library = experimental

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        library = self.library
        _cast_for_compute(model, plan)
        placements = library.Placements([0], [library.Flat()], [library.Flat()], [library.Flat()])
        for module in (*plan.units, model):
            library.fully_shard(module, plan.mesh, placements)
        library.fully_shard_optimizer(optimizer := make_optimizer(model))
        return _MegatronState(model, optimizer, plan)


class _MegatronState(Sharded):
    module: Any

    def full_state(self) -> Mapping[str, Tensor]:
        state = self.module.state_dict()
        return {name.removeprefix("module."): self._whole(tensor) for name, tensor in state.items()}

    def local_state(self) -> object:
        return {name: tensor.clone() for name, tensor in self.module.state_dict().items()}

    def load_local_state(self, state: Any) -> None:
        self.module.load_state_dict(state)

    def _whole(self, tensor: Tensor) -> Tensor:
        from megatron_fsdp.uneven_dtensor import uneven_dtensor_to_full_tensor

        if not isinstance(tensor, DTensor):
            return tensor
        whole = uneven_dtensor_to_full_tensor(tensor)
        # Undoes the adapter's cast for frozen parameters, which have no main weights.
        return whole if self.plan.precision.param is None else whole.float()


class MegatronSharded(_MegatronState):
    def step(self) -> None:
        self.optimizer.step()
        self.module.install_optimized_model_weights()

    def zero_grad(self, *, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none=set_to_none)
        self.module.zero_grad_buffer()


class MegatronOptimizerSharded(_MegatronState):
    def save(self, folder: Path) -> None:
        dcp.save(self._sharded_state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        state = self._sharded_state()
        dcp.load(state, checkpoint_id=folder)
        self.module.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def _sharded_state(self) -> dict[str, Any]:
        return {"model": self.module.state_dict(), "optimizer": self.optimizer.state_dict()}
