"""What the arguments of `FullyShardedDataParallel` mean to the core."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..core.config import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, UnitConfig
from ..core.topology import Topology, default_device_type, indexed
from .options import CPUOffload, MixedPrecision, ShardingStrategy

Groups = dist.ProcessGroup | tuple[dist.ProcessGroup, dist.ProcessGroup]


_HYBRID = (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2)
_RESHARDING = (ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD)
_node_groups: WeakKeyDictionary[dist.ProcessGroup, dict[int, Groups]] = WeakKeyDictionary()


def choose_groups(groups: Groups | None, mesh: DeviceMesh | None, strategy: ShardingStrategy) -> Groups:
    """One group, or for HSDP the pair of the shard group and the replicate group."""
    if mesh is not None:
        if groups is not None:
            raise ValueError("Cannot pass both process_group and device_mesh. Pass one of them.")
        groups = (mesh.get_group(1), mesh.get_group(0)) if mesh.ndim == 2 else mesh.get_group()
    if groups is None:
        if not dist.is_initialized():
            raise ValueError("Default process group has not been initialized. Call init_process_group first.")
        groups = _within_and_across_nodes() if strategy in _HYBRID else dist.group.WORLD
    if isinstance(groups, tuple) != (strategy in _HYBRID):
        raise ValueError(
            "HSDP needs a 2-D device_mesh or a (shard, replicate) pair as process_group, "
            f"and the other strategies need one group; got {strategy} with {groups}."
        )
    assert groups is not None
    return groups


def _within_and_across_nodes() -> Groups:
    """Shard over the devices of one node, and replicate over the nodes."""
    world: Any = dist.group.WORLD
    devices = torch.get_device_module().device_count() if torch.accelerator.is_available() else world.size()
    size, groups = min(devices, world.size()), _node_groups.setdefault(world, {})
    if size not in groups:
        across = [list(range(first, world.size(), size)) for first in range(size)]
        groups[size] = dist.new_subgroups(size)[0], dist.new_subgroups_by_enumeration(across)[0]
    return groups[size]


def choose_device(module: nn.Module, device_id: int | str | torch.device | None) -> torch.device:
    """The device given; else the accelerator that the module is on; else the current one."""
    if isinstance(device_id, int):
        return indexed(torch.device(default_device_type(), device_id))
    if device_id is not None:
        return indexed(torch.device(device_id))
    placed = (param.device for param in module.parameters() if param.device.type not in ("cpu", "meta"))
    return next(placed, None) or indexed(torch.device(default_device_type()))


def unit_config(
    groups: Groups, device: torch.device, strategy: ShardingStrategy, mp: MixedPrecision, offload: CPUOffload
) -> UnitConfig:
    if isinstance(groups, tuple):
        topology = Topology(device, *groups)
    elif strategy is ShardingStrategy.NO_SHARD:
        topology = Topology(device, None, groups)
    else:
        topology = Topology(device, groups)
    return UnitConfig(
        topology,
        MixedPrecisionPolicy(mp.param_dtype, mp.reduce_dtype, None, mp.cast_forward_inputs, mp.buffer_dtype),
        CPUOffloadPolicy() if offload.offload_params else OffloadPolicy(),
        reshard_after_forward=None if strategy in _RESHARDING else False,
        cast_root_inputs=mp.cast_root_forward_inputs,
        keeps_low_precision_grads=mp.keep_low_precision_grads,
    )


def choose_ignored(
    modules: Iterable[nn.Module] | None, states: Iterable[Any] | None
) -> tuple[list[nn.Module], frozenset[torch.Tensor]]:
    """The ignored modules, and the parameters that are ignored one by one."""
    if modules is not None and states is not None:
        raise ValueError("Cannot pass both ignored_modules and ignored_states at the same time. Pass one.")
    items = list(states or ())
    if all(isinstance(item, nn.Module) for item in items):
        return [*(modules or ()), *items], frozenset()
    if not all(isinstance(item, nn.Parameter) for item in items):
        kinds = sorted({type(item) for item in items}, key=repr)
        raise ValueError(
            f"ignored_states expects all nn.Parameter or all nn.Module list elements but got types {kinds}"
        )
    return [], frozenset(items)
