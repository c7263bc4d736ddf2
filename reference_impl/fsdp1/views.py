"""The wrapper's shards are plain tensors. In a state they appear as DTensors, which say where they belong."""

from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..core.dtensors import distribution_over
from ..core.shard import ShardedParameter

_meshes: WeakKeyDictionary[dist.ProcessGroup, DeviceMesh] = WeakKeyDictionary()


def as_dtensor(shard: ShardedParameter, data: torch.Tensor) -> torch.Tensor:
    layout, topology = shard.layout, shard.layout.topology
    if topology.shard_group is None:
        return layout.distribute(data.view(layout.local_shape))
    if topology.shard_group not in _meshes:
        _meshes[topology.shard_group] = DeviceMesh.from_group(topology.shard_group, topology.device.type)
    mesh = _meshes[topology.shard_group] if shard.mesh is None else shard.mesh
    dim = None if layout.is_replicated else layout.dim
    return distribution_over(mesh, dim, layout.whole_shape, layout.earlier_splits).wrap(data)
