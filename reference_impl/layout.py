"""Where a rank's shard lies in its parameter.

Three sizes of one parameter appear throughout the engine:

- *whole*: the parameter of the unsharded model;
- *local*: what this rank computes with. That is the whole, unless tensor parallelism split it first;
- *shard*: this rank's rows of the local tensor. A scalar counts as one row.
"""

import math

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from .topology import Topology


def _chunk(length: int, count: int, index: int) -> tuple[int, int]:
    """The start and length of piece `index` of `count`. The last pieces may be short or empty."""
    step = math.ceil(length / count)
    start = min(index * step, length)
    return start, min(step, length - start)


class Layout:
    def __init__(self, param: torch.Tensor, topology: Topology) -> None:
        self.topology = topology
        self.whole_shape = param.shape
        self._split = (param.device_mesh, param.placements) if isinstance(param, DTensor) else None
        self.split_groups: tuple[dist.ProcessGroup, ...] = ()  # Tensor parallelism splits it over these.
        self.offset = [0] * max(param.dim(), 1)
        shape = list(param.shape) or [1]
        if isinstance(param, DTensor):
            self._narrow_to_local(param, shape)
        self.local_shape = torch.Size(shape) if param.dim() else param.shape
        self._first_row, rows = _chunk(shape[0], topology.shard_size, topology.shard_rank)
        self.offset[0] += self._first_row
        self.shard_shape = torch.Size([rows, *shape[1:]])
        # Collectives need pieces of equal size, so on the wire every shard is as long as the first.
        self.padded_numel = math.ceil(shape[0] / topology.shard_size) * math.prod(shape[1:])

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
    def groups(self) -> tuple[dist.ProcessGroup, ...]:
        """The groups over which different pieces of the parameter are spread."""
        shard_group = self.topology.shard_group
        return self.split_groups if shard_group is None else (shard_group, *self.split_groups)

    def shard_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's shard, as a view, of a whole tensor or of one that `distribute` returned."""
        if isinstance(tensor, DTensor):
            return torch.atleast_1d(self.local(tensor)).narrow(0, self._first_row, self.shard_shape[0])
        tensor = torch.atleast_1d(tensor)
        for dim, (start, length) in enumerate(zip(self.offset, self.shard_shape, strict=True)):
            tensor = tensor.narrow(dim, start, length)
        return tensor

    def as_grid(self, local: torch.Tensor) -> torch.Tensor:
        """`local` with one padded row for each rank."""
        ranks = self.topology.shard_size
        padding = ranks * self.padded_numel - local.numel()
        if padding:
            local = torch.cat([local.reshape(-1), local.new_zeros(padding)])
        return local.reshape(ranks, self.padded_numel)

    def from_grid(self, grid: torch.Tensor) -> torch.Tensor:
        """The inverse of `as_grid`, as a view."""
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
        local = tensor.redistribute(*self._split).to_local()
        return local.wait() if hasattr(local, "wait") else local

    def whole(self, local: torch.Tensor) -> torch.Tensor:
        tensor = self.distribute(local)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
