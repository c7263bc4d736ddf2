"""Where a rank's shard lies in its parameter.

Three sizes of one parameter appear throughout the engine:

- *whole*: the parameter of the unsharded model;
- *local*: what this rank computes with. That is the whole, unless tensor parallelism split it first;
- *shard*: this rank's rows of the local tensor, or a slice of another dimension. A scalar is one row,
  which every rank keeps.
"""

import math
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from .topology import Topology


def _chunk(length: int, count: int, index: int) -> tuple[int, int]:
    """The start and length of piece `index` of `count`. The last pieces may be short or empty."""
    step = math.ceil(length / count)
    start = min(index * step, length)
    return start, min(step, length - start)


def _lengthened(tensor: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    missing = (*tensor.shape[:dim], length - tensor.shape[dim], *tensor.shape[dim + 1 :])
    return torch.cat([tensor.detach(), tensor.new_zeros(missing)], dim)


class Layout:
    """
    Args:
        dim: The dimension that is sharded. `None`: every rank keeps the whole of this scalar.
        data_axes: The axes of a DTensor parameter's mesh along which the ranks are data-parallel.
    """

    def __init__(
        self, param: torch.Tensor, topology: Topology, dim: int | None = 0, data_axes: Collection[int] = ()
    ) -> None:
        self.topology = topology
        self.whole_shape = param.shape
        self.dim, self.is_replicated = dim or 0, dim is None
        self._split = (param.device_mesh, param.placements) if isinstance(param, DTensor) else None
        self._data_axes = data_axes
        self.split_groups: tuple[dist.ProcessGroup, ...] = ()  # Tensor parallelism splits it over these.
        self.offset = [0] * max(param.dim(), 1)
        shape = list(param.shape) or [1]
        if isinstance(param, DTensor):
            self._narrow_to_local(param, shape)
        self.local_shape = torch.Size(shape) if param.dim() else param.shape
        length = shape[self.dim]
        #: Whether padding lies inside the rows of the local tensor, and not only after its end.
        self.is_ragged = bool(self.dim and length % topology.shard_size)
        # Collectives need pieces of equal size, so on the wire every shard is as long as the first.
        shape[self.dim] = math.ceil(length / topology.shard_size)
        self.padded_shape = torch.Size(shape)
        self.padded_numel = math.prod(shape)
        index = 0 if self.is_replicated else topology.shard_rank
        self._first_row, shape[self.dim] = _chunk(length, topology.shard_size, index)
        self.offset[self.dim] += self._first_row
        self.shard_shape = torch.Size(shape)

    def _narrow_to_local(self, param: DTensor, shape: list[int]) -> None:
        mesh = param.device_mesh
        for axis, placement in enumerate(param.placements):
            if type(placement) is Shard:
                dim = placement.dim
                start, shape[dim] = _chunk(shape[dim], mesh.size(axis), mesh.get_local_rank(axis))
                self.offset[dim] += start
                self.split_groups += (mesh.get_group(axis),)
            elif not placement.is_replicate():
                raise ValueError(f"FSDP supports Shard and Replicate parameters, but got {placement}")

    @property
    def earlier_splits(self) -> list[tuple[DeviceMesh, tuple[Placement, ...]]]:
        return [] if self._split is None else [self._split]

    @property
    def groups(self) -> tuple[dist.ProcessGroup, ...]:
        """The groups over which different pieces of the parameter are spread."""
        shard_group = None if self.is_replicated else self.topology.shard_group
        return self.split_groups if shard_group is None else (shard_group, *self.split_groups)

    def shard_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's shard, as a view, of a whole tensor or of one that `distribute` returned."""
        if isinstance(tensor, DTensor):
            local = torch.atleast_1d(self.local(tensor))
            return local.narrow(self.dim, self._first_row, self.shard_shape[self.dim])
        tensor = torch.atleast_1d(tensor)
        for dim, (start, length) in enumerate(zip(self.offset, self.shard_shape, strict=True)):
            tensor = tensor.narrow(dim, start, length)
        return tensor

    def as_grid(self, local: torch.Tensor) -> torch.Tensor:
        """`local` with one padded row for each rank."""
        ranks = self.topology.shard_size
        if self.is_replicated:
            return local.expand(ranks, 1)
        if self.is_ragged:
            local = _lengthened(local, self.dim, ranks * self.padded_shape[self.dim])
        if self.dim:
            return self.by_rank(local.contiguous()).reshape(ranks, self.padded_numel)
        padding = ranks * self.padded_numel - local.numel()
        if padding:
            local = torch.cat([local.reshape(-1), local.new_zeros(padding)])
        return local.reshape(ranks, self.padded_numel)

    def pad(self, shard: torch.Tensor) -> torch.Tensor:
        """`shard` with the padding that lies inside its rows, if any."""
        return _lengthened(shard, self.dim, self.padded_shape[self.dim]) if self.is_ragged else shard

    def unpad(self, band: torch.Tensor) -> torch.Tensor:
        """The inverse of `pad`, for a flat tensor."""
        if not self.is_ragged:
            return band
        return band.view(self.padded_shape).narrow(self.dim, 0, self.shard_shape[self.dim]).flatten().clone()

    def close_gaps(self, grid: torch.Tensor) -> None:
        """Once a grid has been filled through `by_rank`, move the padding in its rows to its end."""
        if self.is_ragged:
            rows = grid.view(*self.local_shape[: self.dim], -1, *self.local_shape[self.dim + 1 :])
            self.from_grid(grid).copy_(rows.narrow(self.dim, 0, self.local_shape[self.dim]).clone())

    def by_rank(self, grid: torch.Tensor) -> torch.Tensor:
        """A view of the memory of a local tensor, whose first index is the rank that holds an element."""
        if not self.dim:
            return grid
        return grid.view(math.prod(self.shard_shape[: self.dim]), self.topology.shard_size, -1).transpose(
            0, 1
        )

    def from_grid(self, grid: torch.Tensor) -> torch.Tensor:
        """The local tensor, as a view of a grid that was filled through `by_rank`."""
        return grid.view(-1)[: self.local_shape.numel()].view(self.local_shape)

    def distribute(self, local: torch.Tensor) -> torch.Tensor:
        """`local` as the module knows its parameter: a DTensor under tensor parallelism."""
        if self._split is None:
            return local
        stride = torch.empty(self.whole_shape, device="meta").stride()
        return DTensor.from_local(local, *self._split, shape=self.whole_shape, stride=stride)

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """The inverse of `distribute`. A gradient may first have to be summed over the other ranks."""
        if self._split is None or not isinstance(tensor, DTensor):
            return tensor
        mesh, placements = self._split
        # The sum over data-parallel ranks is the engine's to take.
        wanted = [tensor.placements[i] if i in self._data_axes else p for i, p in enumerate(placements)]
        local = tensor.redistribute(mesh, wanted).to_local()
        return local.wait() if hasattr(local, "wait") else local

    def whole(self, local: torch.Tensor) -> torch.Tensor:
        tensor = self.distribute(local)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
