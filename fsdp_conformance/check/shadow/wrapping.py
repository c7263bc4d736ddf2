"""What FSDP1's constructor does to a module before it shards: wrap its parts, initialise, move, broadcast."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_conformance.check.shadow import unit as units
from fsdp_conformance.observe.memory import local_piece


@dataclass(frozen=True)
class Arguments:
    """The constructor's arguments."""

    process_group: Any
    sharding_strategy: Any
    cpu_offload: Any
    auto_wrap_policy: Any
    backward_prefetch: Any
    mixed_precision: Any
    ignored_modules: Any
    param_init_fn: Any
    device_id: Any
    sync_module_states: bool
    forward_prefetch: bool
    limit_all_gathers: bool
    use_orig_params: bool
    ignored_states: Any
    device_mesh: Any


@dataclass(frozen=True)
class Ignored:
    modules: set[nn.Module]
    parameters: set[Tensor]


def ignored_by(options: Arguments, inner: list[Ignored]) -> Ignored:
    """What an inner unit ignores, the units around it ignore too."""
    named = [*(options.ignored_modules or ()), *(options.ignored_states or ())]
    modules = {module for each in named if isinstance(each, nn.Module) for module in each.modules()}
    parameters = {each for each in named if isinstance(each, Tensor)}
    parameters.update(parameter for module in modules for parameter in module.parameters())
    return Ignored(
        modules.union(*(each.modules for each in inner)),
        parameters.union(*(each.parameters for each in inner)),
    )


def groups_of(options: Arguments) -> list[dist.ProcessGroup]:
    """Those that average a gradient. FSDP1 would shard over the first."""
    if (mesh := options.device_mesh) is not None:
        is_hsdp = options.sharding_strategy is not None and "HYBRID" in options.sharding_strategy.name
        return [mesh.get_group(dim) for dim in ((1, 0) if is_hsdp else (0,))]
    group = options.process_group
    return list(group) if isinstance(group, tuple) else [group or dist.group.WORLD]  # type: ignore[list-item]


def wrap_parts(root: nn.Module, options: Arguments, ignored: Ignored, wrap: Callable[..., nn.Module]) -> None:
    """Gives the model the same tree of wrappers as FSDP1 does, so its names and its units are the same."""
    policy, precision = options.auto_wrap_policy, options.mixed_precision
    passed_on = replace(options, auto_wrap_policy=None, ignored_modules=None, ignored_states=None)
    inherited = vars(passed_on) | {"ignored_states": list(ignored.parameters) or None}
    kept_wide = tuple(precision._module_classes_to_ignore) if precision else ()
    if hasattr(policy, "_run_policy"):
        chosen = dict(policy._run_policy(root, ignored.modules, dict(inherited)))
    else:
        chosen = {}
        _ask(policy, root, ignored, kept_wide, chosen)
        chosen = {module: inherited | getattr(module, "_wrap_overrides", {}) for module in chosen}
    for module in root.modules():
        if isinstance(module, kept_wide):
            _compute_in_float32(module)
            if module not in ignored.modules:
                chosen[module] = chosen.get(module, inherited) | {"mixed_precision": None}
    seen = {root}

    def visit(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if child not in seen:
                seen.add(child)
                visit(child)
                if child in chosen:
                    setattr(parent, name, wrap(child, **chosen[child]))

    visit(root)


def _ask(
    policy: Any, module: nn.Module, ignored: Ignored, always: tuple[type, ...], chosen: dict[nn.Module, Any]
) -> int:
    """Notes the modules that a function chooses. Returns how many elements they take out of `module`."""
    size = sum(each.numel() for each in module.parameters() if each not in ignored.parameters)
    # The search for classes that stay in float32 goes everywhere, and takes the policy with it.
    if not (always or policy(module=module, recurse=True, nonwrapped_numel=size)):
        return 0
    children = [child for child in module.children() if child not in ignored.modules]
    taken = sum(_ask(policy, child, ignored, always, chosen) for child in children)
    if isinstance(module, always) or policy(module=module, recurse=False, nonwrapped_numel=size - taken):
        chosen[module] = None
        return size
    return taken


def _compute_in_float32(module: nn.Module) -> None:
    given: list[torch.dtype] = []

    def widen(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            given[:] = [tensor.dtype]
        return units.cast(tensor, torch.float32)  # type: ignore[no-any-return]

    module.register_forward_pre_hook(lambda _, args: units.map_tensors(widen, args))
    module.register_forward_hook(lambda _, args, output: units.cast(output, given[0] if given else None))


def device_of(tensors: Collection[Tensor], device_id: Any) -> torch.device:
    placed = [each.device for each in tensors if each.device.type not in ("cpu", "meta")]
    if device_id is None and placed:
        return placed[0]
    named = None if isinstance(device_id, int | None) else torch.device(device_id)
    device = units.current_device(
        "cpu" if named and named.type == "cpu" else torch._C._get_accelerator().type
    )
    index = device_id if named is None else named.index
    return device if index is None or device.type == "cpu" else torch.device(device.type, index)


def tensors_of(modules: list[nn.Module], ignored: Ignored) -> list[Tensor]:
    found = (each for module in modules for each in (*module.parameters(False), *module.buffers(False)))
    return [each for each in dict.fromkeys(found) if each not in ignored.parameters]


def place(modules: list[nn.Module], options: Arguments, ignored: Ignored, device: torch.device) -> None:
    if any(each.is_meta for each in tensors_of(modules, ignored)):
        for module in _level_by_level(modules):
            if options.param_init_fn is not None:
                options.param_init_fn(module)
            elif [*module.parameters(False), *module.buffers(False)]:
                with torch.no_grad():
                    module.to_empty(device=device, recurse=False).reset_parameters()  # type: ignore[operator]
    for tensor in tensors_of(modules, ignored):
        move_in_place(tensor, device)
        for group in groups_of(options) if options.sync_module_states else ():
            _broadcast(local_piece(tensor).data, group)


def move_in_place(tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        tensor.data = tensor.data.to(device)


def _broadcast(tensor: Tensor, group: dist.ProcessGroup) -> None:
    packed = tensor.contiguous()
    dist.broadcast(packed, group=group, group_src=0)
    if packed is not tensor:
        tensor.copy_(packed)


def _level_by_level(modules: list[nn.Module]) -> list[nn.Module]:
    """The order in which FSDP1 initialises, which decides the random numbers that each module draws."""
    ordered, left = modules[:1], set(modules[1:])
    for module in ordered:
        children = [child for child in module.children() if child in left]
        left.difference_update(children)
        ordered += children
    return ordered
