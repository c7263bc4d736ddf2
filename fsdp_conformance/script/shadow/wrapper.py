"""The stand-in for `FullyShardedDataParallel`: its parameters stay the module's own."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from fsdp_conformance.script.rank.layout import CannotFollow
from fsdp_conformance.script.shadow import unit as units
from fsdp_conformance.script.shadow.unit import Unit, Weight


class FullyShardedDataParallel(nn.Module):
    """One unit, whatever the policy. It shares the wrapped module's members, so names get no prefix."""

    _depth = 0

    def __init__(
        self,
        module: nn.Module,
        process_group: Any = None,
        sharding_strategy: Any = None,
        cpu_offload: Any = None,
        auto_wrap_policy: Any = None,
        backward_prefetch: Any = None,
        mixed_precision: Any = None,
        ignored_modules: Any = None,
        param_init_fn: Any = None,
        device_id: Any = None,
        sync_module_states: bool = False,
        forward_prefetch: bool = False,
        limit_all_gathers: bool = True,
        use_orig_params: bool = False,
        ignored_states: Any = None,
        device_mesh: Any = None,
    ) -> None:
        super().__init__()
        _refuse_policies_with_options(auto_wrap_policy, module)
        shared = {name: vars(module)[name] for name in ("_parameters", "_buffers", "_modules")}
        vars(self).update(
            shared, module=module, _non_persistent_buffers_set=module._non_persistent_buffers_set
        )
        self.mixed_precision = policy = mixed_precision or fsdp.MixedPrecision()
        self.sharding_strategy, self.training = sharding_strategy, module.training
        groups: list[Any] = (
            list(process_group) if isinstance(process_group, tuple) else [process_group or dist.group.WORLD]
        )
        groups = groups if device_mesh is None else device_mesh.get_all_groups()
        self.process_group, self.rank, self.world_size = groups[0], groups[0].rank(), groups[0].size()
        units.dtypes_in_use.update(filter(None, (policy.param_dtype, policy.reduce_dtype)))

        ignored = [*(ignored_modules or ()), *(ignored_states or ())]
        own = list(
            units.own_modules(module, lambda m: isinstance(m, FullyShardedDataParallel) or m in set(ignored))
        )
        self.compute_device = device = _device_of(module, device_id)
        _place(own, device, param_init_fn)
        if sync_module_states:
            for tensor in (t for each in own for t in (*each.parameters(False), *each.buffers(False))):
                for group in groups:
                    dist.broadcast(tensor.data, group=group, group_src=0)
        kept_wide = policy._module_classes_to_ignore if auto_wrap_policy and mixed_precision else ()
        wide = {inner for each in own if isinstance(each, tuple(kept_wide)) for inner in each.modules()}
        for each in (each for each in own if isinstance(each, tuple(kept_wide))):
            _compute_in_float32(each)
        vars(self)["_narrow"] = [each for each in own if each not in wide]

        def make(owner: nn.Module, parameter: Tensor) -> Weight:
            weight = Weight(groups, None if owner in wide else policy.param_dtype)
            if isinstance(parameter, DTensor):
                weight.inner = parameter.device_mesh, parameter.placements
            return weight

        self._unit = Unit(units.weights_of(own, (x for x in ignored if isinstance(x, Tensor)), make), device)
        if auto_wrap_policy and policy.cast_forward_inputs:
            for each in _chosen_by(auto_wrap_policy, module):
                each.register_forward_pre_hook(
                    lambda _, args, kwargs: units.cast((args, kwargs), policy.param_dtype), with_kwargs=True
                )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        policy, is_root = self.mixed_precision, not FullyShardedDataParallel._depth
        if is_root:
            args, kwargs = units.move((args, kwargs), self.compute_device)
        if policy.cast_forward_inputs or (is_root and policy.cast_root_forward_inputs):
            args, kwargs = units.cast((args, kwargs), policy.param_dtype)
        for buffer in (buffer for each in self._narrow for buffer in each.buffers(recurse=False)):
            buffer.data = units.cast(buffer.data, policy.buffer_dtype)
        self._unit.use_working()
        FullyShardedDataParallel._depth += 1
        try:
            return self.module(*args, **kwargs)
        finally:
            FullyShardedDataParallel._depth -= 1
            if torch._C._current_graph_task_id() == -1:
                self._unit.use_resting()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["module"], name) if "module" in vars(self) else super().__getattr__(name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def train(self, mode: bool = True) -> "FullyShardedDataParallel":
        self.training = self.module.train(mode).training
        return self

    def apply(self, fn: Any) -> "FullyShardedDataParallel":
        self.module.apply(fn)
        return self

    @staticmethod
    def fsdp_modules(module: nn.Module, root_only: bool = False) -> list[Any]:
        found = [each for each in module.modules() if isinstance(each, FullyShardedDataParallel)]
        return found[:1] if root_only else found

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before = {each._unit: each._unit.reduces for each in self.fsdp_modules(self)}
        try:
            for unit in before:
                unit.reduces = False
            yield
        finally:
            for unit, reduces in before.items():
                unit.reduces = reduces

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        return nn.utils.clip_grad.clip_grad_norm_(self.parameters(), max_norm, norm_type)

    def register_comm_hook(self, state: object, hook: Any) -> None:
        """Known hooks average in a narrower dtype."""
        if not getattr(hook, "__name__", "").endswith(("allreduce_hook", "scatter_hook", "compress_hook")):
            raise CannotFollow("a communication hook is given flat shards, which the stand-in does not have")
        units.dtypes_in_use.add(torch.bfloat16)

    @staticmethod
    def summon_full_params(*args: Any, **kwargs: Any) -> Any:
        return nullcontext()

    state_dict_type = summon_full_params

    @staticmethod
    def set_state_dict_type(*args: Any, **kwargs: Any) -> None:
        """Every kind of state is the whole state."""

    @staticmethod
    def optim_state_dict(model: nn.Module, optim: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        names, state = _names_in(model, optim), optim.state_dict()
        groups = [g | {"params": [names[index] for index in g["params"]]} for g in state["param_groups"]]
        return {
            "state": {names[index]: each for index, each in state["state"].items()},
            "param_groups": groups,
        }

    full_optim_state_dict = sharded_optim_state_dict = optim_state_dict

    @staticmethod
    def optim_state_dict_to_load(
        model: nn.Module, optim: Any, optim_state_dict: Any, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        shared = [optim_state_dict]
        dist.broadcast_object_list(shared, src=0)  # often only rank 0 has it
        numbers = {name: index for index, name in enumerate(_names_in(model, optim))}
        own_groups = optim.state_dict()["param_groups"]
        groups = [
            g | {"params": own["params"]}
            for g, own in zip(shared[0]["param_groups"], own_groups, strict=True)
        ]
        return {
            "state": {numbers[name]: each for name, each in shared[0]["state"].items()},
            "param_groups": groups,
        }


def _names_in(model: nn.Module, optimizer: Any) -> list[str]:
    names = {id(p): name.replace("_checkpoint_wrapped_module.", "") for name, p in model.named_parameters()}
    return [names[id(parameter)] for group in optimizer.param_groups for parameter in group["params"]]


def _device_of(module: nn.Module, device_id: Any) -> torch.device:
    placed = [each.device for each in module.parameters() if each.device.type not in ("cpu", "meta")]
    if device_id is None and placed:
        return placed[0]
    named = None if isinstance(device_id, int | None) else torch.device(device_id)
    device = units.current_device(
        "cpu" if named and named.type == "cpu" else torch._C._get_accelerator().type
    )
    index = device_id if named is None else named.index
    return device if index is None or device.type == "cpu" else torch.device(device.type, index)


def _place(modules: list[nn.Module], device: torch.device, initialise: Any) -> None:
    for module in modules:
        if any(tensor.is_meta for tensor in (*module.parameters(False), *module.buffers(False))):
            with torch.no_grad():
                if initialise is not None:
                    initialise(module)
                else:
                    module.to_empty(device=device, recurse=False).reset_parameters()  # type: ignore[operator]
        module._apply(lambda tensor: tensor.to(device), recurse=False)  # type: ignore[no-untyped-call]


def _compute_in_float32(module: nn.Module) -> None:
    forward = module.forward

    @functools.wraps(forward)
    def widened(*args: Any, **kwargs: Any) -> Any:
        given = [each.dtype for each in args if isinstance(each, Tensor) and each.is_floating_point()]
        return units.cast(forward(*units.cast(args, torch.float32), **kwargs), given[0] if given else None)

    module.forward = widened


def _chosen_by(policy: Any, root: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    if hasattr(policy, "_run_policy"):
        return dict(policy._run_policy(root, set(), {}))
    sizes = {module: sum(each.numel() for each in module.parameters()) for module in root.modules()}
    return {m: {} for m, size in sizes.items() if policy(module=m, recurse=False, nonwrapped_numel=size)}


def _refuse_policies_with_options(policy: Any, root: nn.Module) -> None:
    if hasattr(policy, "_run_policy"):
        options = {name for each in _chosen_by(policy, root).values() for name in each}
        if options & {"mixed_precision", "process_group", "device_mesh"}:
            raise CannotFollow("the wrapping policy gives some units a precision or a group of their own")
