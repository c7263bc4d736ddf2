"""Shards as DTensors, by which PyTorch's own clipping, loss scaling and checkpoints see whole parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Distribution:
    """How DTensor describes the shards of one parameter."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size

    def wrap(self, shard: torch.Tensor) -> DTensor:
        """Not `DTensor.from_local`, which would move an offloaded shard to the mesh's device."""
        stride = tuple(math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        spec = DTensorSpec(self.mesh, self.placements, TensorMeta(self.shape, stride, shard.dtype))
        return DTensor(shard if self.shape else shard.view(()), spec, requires_grad=False)  # type: ignore[call-arg, arg-type]

    def describes(self, tensor: object) -> bool:
        if not isinstance(tensor, DTensor):
            return False
        return (tensor.device_mesh, tensor.placements, tensor.shape) == (
            self.mesh,
            self.placements,
            self.shape,
        )


def shard_placement(dim: int | None, later: Sequence[tuple[Placement, int]]) -> Placement:
    """`later` has the placement and size of each later mesh axis. Those split the tensor before we do."""
    if dim is None:
        return Replicate()
    earlier_pieces = math.prod(size for placement, size in later if placement.is_shard(dim))
    return _StridedShard(dim, split_factor=earlier_pieces) if earlier_pieces > 1 else Shard(dim)


def distribution_over(
    mesh: DeviceMesh,
    dim: int | None,
    shape: torch.Size,
    others: Sequence[tuple[DeviceMesh, Sequence[Placement]]] = (),
) -> Distribution:
    """Sharded along the last axis of `mesh`, after `others` have split the parameter."""
    later = [(p, other.size(axis)) for other, placements in others for axis, p in enumerate(placements)]
    placements = (*[Replicate()] * (mesh.ndim - 1), shard_placement(dim, later), *(p for p, _ in later))
    whole = DeviceMesh._concatenate([mesh, *(other for other, _ in others)]) if others else mesh
    return Distribution(whole, placements, shape)
