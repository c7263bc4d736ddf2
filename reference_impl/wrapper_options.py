"""The option types of the wrapper face, and what they mean to the core."""

from dataclasses import dataclass
from enum import Enum, auto

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .config import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, UnitConfig
from .topology import Topology, default_device_type, indexed

Groups = dist.ProcessGroup | tuple[dist.ProcessGroup, dist.ProcessGroup]


class ShardingStrategy(Enum):
    FULL_SHARD = auto()
    SHARD_GRAD_OP = auto()  # Keeps the full parameters from forward to backward.
    NO_SHARD = auto()
    HYBRID_SHARD = auto()
    _HYBRID_SHARD_ZERO2 = auto()


HYBRID = (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2)
_RESHARDING = (ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD)


@dataclass
class CPUOffload:
    offload_params: bool = False


@dataclass
class MixedPrecision:
    """As `MixedPrecisionPolicy`, except that by default only the outermost unit casts its inputs."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = False
    cast_root_forward_inputs: bool = True


def choose_groups(groups: Groups | None, mesh: DeviceMesh | None, strategy: ShardingStrategy) -> Groups:
    """One group, or for hybrid sharding the pair of the shard group and the replicate group."""
    if mesh is not None:
        if groups is not None:
            raise ValueError("Cannot pass both process_group and device_mesh. Pass one of them.")
        groups = (mesh.get_group(1), mesh.get_group(0)) if mesh.ndim == 2 else mesh.get_group()
    if groups is None:
        if not dist.is_initialized():
            raise ValueError("Default process group has not been initialized. Call init_process_group first.")
        groups = dist.group.WORLD
    if isinstance(groups, tuple) != (strategy in HYBRID):
        raise ValueError(
            "Hybrid sharding needs a 2-D device_mesh or a (shard, replicate) pair as process_group, "
            f"and the other strategies need one group; got {strategy} with {groups}."
        )
    assert groups is not None
    return groups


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
    )
