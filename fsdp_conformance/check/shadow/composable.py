"""The stand-in for FSDP2: its parameters are replicated DTensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

from fsdp_conformance.adapters.namespace import torch_has
from fsdp_conformance.check.shadow import api
from fsdp_conformance.check.shadow import unit as units
from fsdp_conformance.check.shadow.composable_unit import ATTRIBUTE, ComposableUnit, FSDPState, units_of
from fsdp_conformance.check.shadow.unit import Weight
from fsdp_conformance.observe.memory import local_piece
from fsdp_conformance.spec.releases import Change


class Methods:
    """They override all of `FSDPModule`, which stays a base class only so that `isinstance` holds."""

    def unshard(self: Any, async_op: bool) -> Any:
        self._shadow_unit.use_working()
        return fsdp.UnshardHandle() if async_op else None

    def reshard(self: Any) -> None:
        self._shadow_unit.reshard()

    def reset_iter_state(self: Any) -> None:
        for unit in units_of(self, recurse=True):
            unit.reshard()
            unit.take_gradients()
            for weight in unit.weights:
                weight.unreduced = None
                if torch_has(Change.RESET_DROPS_GRADIENTS):
                    weight.resting.grad = None

    def finalize_backward(self: Any, async_op: bool) -> Any:
        for unit in self._shadow_unit.family:
            unit.end_backward()
        return fsdp.GradientReductionHandle() if async_op else None  # type: ignore[attr-defined]

    def get_all_gather_copy_in_stream(self: Any) -> Any:
        return torch.get_device_module(self._shadow_unit.device).current_stream()

    def set_reduce_scatter_input_fn(self: Any, fn: Any, recurse: bool) -> None:
        """PyTorch's own functions only copy."""
        is_own = fn is not None and not getattr(fn, "__module__", "").startswith("torch.distributed.fsdp")
        if is_own and any(unit.weights for unit in units_of(self, recurse=recurse)):
            api.refuse("the script packs gradients into shards itself, which the shadow does not have")

    def set_requires_gradient_sync(self: Any, requires_gradient_sync: bool, recurse: bool) -> None:
        for unit in units_of(self, recurse=recurse):
            unit.reduces = unit.all_reduces = requires_gradient_sync

    def set_requires_all_reduce(self: Any, requires_all_reduce: bool, recurse: bool) -> None:
        for unit in units_of(self, recurse=recurse):
            unit.all_reduces = requires_all_reduce

    def set_reshard_after_forward(self: Any, reshard_after_forward: bool, recurse: bool) -> None:
        for unit in units_of(self, recurse=recurse):
            unit.reshards_after_forward = reshard_after_forward

    def set_reshard_after_backward(self: Any, reshard_after_backward: bool, recurse: bool) -> None:
        for unit in units_of(self, recurse=recurse):
            unit.reshards_after_backward = reshard_after_backward

    def set_reduce_scatter_unused_params(
        self: Any, reduce_scatter_unused_params: bool, recurse: bool
    ) -> None:
        for unit in units_of(self, recurse=recurse):
            unit.zeroes_unused_gradients = reduce_scatter_unused_params

    def set_gradient_divide_factor(self: Any, factor: float) -> None:
        self._shadow_unit.divisor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def _get_fsdp_state(self: Any) -> Any:
        return self._shadow_unit.state

    def _apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        self._shadow_unit.reshard()
        for weight in self._shadow_unit.weights:
            weight.note_grad_dtype(weight.shown)
        return super(fsdp.FSDPModule, self)._apply(fn, recurse)  # type: ignore[misc]


@functools.cache
def members() -> dict[str, Any]:
    return api.held_members(fsdp.FSDPModule, Methods)


@functools.cache
def _class_for(original: type) -> type:
    return type(f"FSDP{original.__name__}", (fsdp.FSDPModule, original), members())


def state_of(module: nn.Module) -> FSDPState | None:
    return next((unit.state for unit in units_of(module, recurse=False)), None)


@functools.cache
def _default_mesh() -> DeviceMesh:
    if not dist.is_initialized():
        dist.init_process_group()
    return init_device_mesh(torch._C._get_accelerator().type, (dist.get_world_size(),))


def fully_shard(
    module: Any,
    mesh: DeviceMesh | None,
    reshard_after_forward: bool | int | None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None,
    mp_policy: Any,
    offload_policy: Any,
    ignored_params: set[nn.Parameter] | None,
    dp_mesh_dims: Any = None,  # not in every release
) -> Any:
    tops = list(module) if isinstance(module, list | tuple) else [module]
    mesh = _default_mesh() if mesh is None else mesh
    device = units.current_device(mesh.device_type)
    home = torch.device("cpu") if isinstance(offload_policy, fsdp.CPUOffloadPolicy) else device
    units.dtypes_in_use.update(filter(None, (mp_policy.param_dtype, mp_policy.reduce_dtype)))

    def make(parameter: Any) -> Weight:
        chosen = shard_placement_fn(parameter) if shard_placement_fn else None
        api.check_fields(chosen)
        own_mesh, dims = mesh, dp_mesh_dims
        if info := getattr(chosen, "mesh_info", None):
            dims = getattr(info, "dp_mesh_dims", None)
            own_mesh = info.mesh if dims is None else info.spmd_mesh
        dtype = mp_policy.param_dtype
        if getattr(mp_policy, "param_dtype_override_fn", None):
            dtype = mp_policy.param_dtype_override_fn(parameter) or dtype
        return _weight(parameter, own_mesh, dims, dtype, home)

    own = [each for top in tops for each in units.own_modules(top, lambda m: isinstance(m, fsdp.FSDPModule))]
    weights = units.weights_of(own, ignored_params or (), make)
    for weight in weights:
        weight.put(weight.resting)
    for each in own:
        each._is_fsdp_managed_module = each._fsdp_use_orig_params = True  # type: ignore[assignment]
        for buffer in each.buffers(recurse=False):
            if not buffer.is_meta and not isinstance(buffer, DTensor):
                buffer.data = buffer.to(device)
    if type(reshard_after_forward) is int:  # the number of ranks over which the shards are then spread
        reshard_after_forward = reshard_after_forward > 1
    unit = ComposableUnit(weights, device, mp_policy, reshard_after_forward)  # type: ignore[arg-type]
    for top in tops:
        _attach(top, unit)
    return module


def _weight(
    parameter: Any, mesh: DeviceMesh, dims: Any, dtype: torch.dtype | None, home: torch.device
) -> Weight:
    if dims is None:
        weight = Weight(parameter, mesh.get_all_groups(), dtype)
        weight.is_hsdp = mesh.ndim > 1
        placements: list[Any] = [Replicate()] * mesh.ndim
        if isinstance(parameter, DTensor):
            mesh = DeviceMesh._concatenate([mesh, parameter.device_mesh])
            placements += parameter.placements
    elif isinstance(parameter, DTensor):
        names = (*dims.replicate_names, *dims.shard_names)
        weight = Weight(parameter, [mesh.get_group(name) for name in names], dtype)
        weight.data_dims = [(mesh.mesh_dim_names or ()).index(name) for name in names]
        weight.is_hsdp = bool(dims.replicate_names)
        placements = list(parameter.placements)
    else:
        api.refuse("with `dp_mesh_dims`, the shadow follows only parameters that are already DTensors")
    # `from_local` would move an offloaded tensor to the mesh's device, so it only gets to describe it.
    local = local_piece(parameter).detach()
    layout = {"shape": parameter.shape, "stride": parameter.stride()}
    described = DTensor.from_local(local.to("meta"), mesh, placements, run_check=False, **layout)
    replicated = DTensor(local if local.is_meta else local.to(home), described._spec, requires_grad=False)
    weight.resting = nn.Parameter(replicated, parameter.requires_grad)
    weight.note_grad_dtype(parameter)
    return weight


def _attach(module: Any, unit: ComposableUnit) -> None:
    module.__class__ = _class_for(module.__class__)
    vars(module)[ATTRIBUTE] = unit
    module.register_forward_pre_hook(unit.enter, prepend=True, with_kwargs=True)
    module.register_forward_hook(unit.leave)
    module.register_state_dict_pre_hook(unit.reshard)
    module.register_load_state_dict_pre_hook(lambda *_: unit.reshard())


def register_fsdp_forward_method(module: Any, method_name: str) -> None:
    if ATTRIBUTE not in vars(module):
        return
    method, unit = getattr(module, method_name), vars(module)[ATTRIBUTE]

    @functools.wraps(method)
    def as_forward(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = unit.enter(module, args, kwargs)
        return unit.leave(module, args, method(*args, **kwargs))

    setattr(module, method_name, as_forward)
