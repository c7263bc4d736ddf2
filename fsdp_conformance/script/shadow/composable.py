"""The stand-in for `fully_shard`: its parameters are replicated DTensors."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

from fsdp_conformance.observe.memory import local_piece
from fsdp_conformance.script.rank.layout import CannotFollow
from fsdp_conformance.script.shadow import unit as units
from fsdp_conformance.script.shadow.unit import Unit, Weight

_TORCH_METHODS = [name for name in vars(fsdp.FSDPModule) if name.startswith(("set_", "_set_", "reset_"))]


class _ComposableUnit(Unit):
    #: How many units are in their forward.
    depth = 0

    def __init__(self, weights: list[Weight], device: torch.device, policy: Any, reshards: Any) -> None:
        super().__init__(weights, device)
        self.policy, self.reshards = policy, reshards

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        inputs = (args, kwargs) if _ComposableUnit.depth else units.move((args, kwargs), self.device)
        _ComposableUnit.depth += 1
        self.use_working()
        return units.cast(inputs, self.policy.param_dtype) if self.policy.cast_forward_inputs else inputs

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        _ComposableUnit.depth -= 1
        stays = self.reshards is False or (self.reshards is None and not _ComposableUnit.depth)
        if not stays and torch._C._current_graph_task_id() == -1:
            self.use_resting()
        return units.cast(output, self.policy.output_dtype)


class FSDPModule:
    """The methods that change what is computed. The others only tune, and do nothing here."""

    _whole_unit: _ComposableUnit

    def unshard(self, async_op: bool = False) -> Any:
        self._whole_unit.use_working()
        return SimpleNamespace(wait=lambda: None) if async_op else None

    def reshard(self) -> None:
        self._whole_unit.use_resting()

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        for unit in _units_of(self, recurse):
            unit.reduces = requires_gradient_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        for unit in _units_of(self, recurse):
            if any(len(weight.groups) > 1 for weight in unit.weights):
                unit.reduces = requires_all_reduce

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        for unit in _units_of(self, recurse):
            unit.reshards = reshard_after_forward

    def set_gradient_divide_factor(self, factor: float) -> None:
        self._whole_unit.divisor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_all_reduce_hook(self, *args: Any, **kwargs: Any) -> None:
        raise CannotFollow("an all-reduce hook is given shards, which the stand-in does not have")

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]


for _name in set(_TORCH_METHODS) - vars(FSDPModule).keys():
    setattr(FSDPModule, _name, lambda *args, **kwargs: None)


def _units_of(module: Any, recurse: bool) -> list[_ComposableUnit]:
    modules = module.modules() if recurse else [module]
    return [each._whole_unit for each in modules if isinstance(each, FSDPModule)]


@functools.cache
def _default_mesh() -> DeviceMesh:
    if not dist.is_initialized():
        dist.init_process_group()
    return init_device_mesh(torch._C._get_accelerator().type, (dist.get_world_size(),))


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: Any = None,
    shard_placement_fn: Any = None,
    mp_policy: Any = fsdp.MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: Any = None,
    ignored_params: Any = None,
    dp_mesh_dims: Any = None,
) -> Any:
    if dp_mesh_dims is not None:
        raise CannotFollow("the stand-in for `fully_shard` has no `dp_mesh_dims`")
    members = list(module) if isinstance(module, list | tuple) else [module]
    mesh = _default_mesh() if mesh is None else mesh
    device = units.current_device(mesh.device_type)
    units.dtypes_in_use.update(filter(None, (mp_policy.param_dtype, mp_policy.reduce_dtype)))
    replacements = {}

    def make(owner: nn.Module, parameter: Any) -> Weight:
        chosen = shard_placement_fn(parameter) if shard_placement_fn else None
        own_mesh = chosen.mesh_info.mesh if hasattr(chosen, "mesh_info") else mesh  # type: ignore[union-attr]
        weight = Weight(own_mesh.get_all_groups(), mp_policy.param_dtype)
        if isinstance(parameter, DTensor):
            weight.inner = parameter.device_mesh, parameter.placements
        replacements[weight] = _replicated(parameter, own_mesh, device)
        return weight

    own = [each for top in members for each in units.own_modules(top, lambda m: isinstance(m, FSDPModule))]
    weights = units.weights_of(own, ignored_params or (), make)
    for weight in weights:
        weight.put(replacements[weight])
    for each in own:
        for buffer in each.buffers(recurse=False):
            if not buffer.is_meta and not isinstance(buffer, DTensor):
                buffer.data = buffer.to(device)
    unit = _ComposableUnit(weights, device, mp_policy, reshard_after_forward)
    for member in members:
        _attach(member, unit)
    return module


def _attach(module: Any, unit: _ComposableUnit) -> None:
    module.__class__ = type(f"FSDP{type(module).__name__}", (FSDPModule, type(module)), {})
    module._whole_unit, module._is_fsdp_managed_module = unit, True
    module.register_forward_pre_hook(unit.enter, prepend=True, with_kwargs=True)
    module.register_forward_hook(unit.leave, always_call=True)
    module.register_state_dict_pre_hook(unit.use_resting)
    module.register_load_state_dict_pre_hook(lambda *_: unit.use_resting())


def _replicated(parameter: Any, mesh: DeviceMesh, device: torch.device) -> nn.Parameter:
    placements = [Replicate()] * mesh.ndim
    if isinstance(parameter, DTensor):
        mesh = DeviceMesh._concatenate([mesh, parameter.device_mesh])
        placements += parameter.placements  # type: ignore[arg-type]
    local = local_piece(parameter).detach()
    local = local if local.is_meta else local.to(device)
    whole = DTensor.from_local(
        local, mesh, placements, run_check=False, shape=parameter.shape, stride=parameter.stride()
    )
    return nn.Parameter(whole, parameter.requires_grad)


def register_fsdp_forward_method(module: Any, method_name: str) -> None:
    if not isinstance(module, FSDPModule):
        return
    method, unit = getattr(module, method_name), module._whole_unit

    @functools.wraps(method)
    def as_forward(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = unit.enter(module, args, kwargs)  # type: ignore[arg-type]
        return unit.leave(module, args, method(*args, **kwargs))  # type: ignore[arg-type]

    setattr(module, method_name, as_forward)
