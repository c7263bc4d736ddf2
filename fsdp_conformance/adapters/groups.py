"""A process group for work beside training, whose collectives must not mix with training's."""

from functools import cache

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def background_group(mesh: DeviceMesh) -> dist.ProcessGroup:
    """On gloo, of all the ranks that train the model on `mesh`."""
    return _group_of(tuple(sorted(mesh._get_root_mesh().mesh.flatten().tolist())))


@cache
def _group_of(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    is_partial = len(ranks) < dist.get_world_size()
    return dist.new_group(list(ranks), backend="gloo", use_local_synchronization=is_partial)
