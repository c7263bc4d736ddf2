"""Which ranks split a parameter, which hold copies of the pieces, and the collectives between them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

# torch 2.13 renamed these two collectives and deprecated the old names.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)

# Process groups are never freed, so all units share those that are derived from a shard group.
_derived: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], dist.ProcessGroup]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Topology:
    """Parameters are split over `shard_group` and replicated over `replicate_group`; either may be absent.

    The other attributes change how the data travels, and not where it lies.

    Attributes:
        gather_comm, reduce_comm: The user's own collectives, each with a method `allocate`.
        replica_comm: The user's own all-reduce over `replicate_group`.
        reduce_group: Has the ranks of `shard_group`, and carries the reductions in its place.
        allocates_in_group: Take the collectives' buffers from the backend, if it offers any.
    """

    device: torch.device
    shard_group: dist.ProcessGroup | None
    replicate_group: dist.ProcessGroup | None = None
    gather_comm: Any = field(default=None, compare=False)
    reduce_comm: Any = field(default=None, compare=False)
    replica_comm: Any = field(default=None, compare=False)
    reduce_group: dist.ProcessGroup | None = field(default=None, compare=False)
    allocates_in_group: bool = field(default=False, compare=False)

    @classmethod
    def of_mesh(cls, mesh: DeviceMesh) -> "Topology":
        """A 1-D mesh shards; a 2-D mesh replicates along its first dimension and shards along its second."""
        if mesh.ndim not in (1, 2):
            raise ValueError(f"FSDP expects a 1D or 2D DeviceMesh but got {mesh}")
        replicate_group = mesh.get_group(0) if mesh.ndim == 2 else None
        return cls(indexed(torch.device(mesh.device_type)), mesh.get_group(mesh.ndim - 1), replicate_group)

    @cached_property
    def groups(self) -> tuple[dist.ProcessGroup, ...]:
        return tuple(group for group in (self.shard_group, self.replicate_group) if group is not None)

    @cached_property
    def reaches_hosts(self) -> bool:
        """Whether its groups take CPU tensors, as those made with "cpu:gloo,cuda:nccl" do."""
        return all(torch.device("cpu") in group._device_types for group in self.groups)

    @cached_property
    def shard_rank(self) -> int:
        return 0 if self.shard_group is None else self.shard_group.rank()

    @cached_property
    def shard_size(self) -> int:
        return 1 if self.shard_group is None else self.shard_group.size()

    @cached_property
    def size(self) -> int:
        """The number of ranks whose gradients are averaged."""
        return self.shard_size * (1 if self.replicate_group is None else self.replicate_group.size())

    def derived_group(self, size: int) -> dist.ProcessGroup:
        """Another process group, of the `size` neighbours in the shard group among which this rank is."""
        assert self.shard_group is not None
        first = self.shard_rank - self.shard_rank % size
        ranks = tuple(dist.get_process_group_ranks(self.shard_group)[first : first + size])
        groups = _derived.setdefault(self.shard_group, {})
        if ranks not in groups:
            groups[ranks] = dist.new_group(list(ranks), use_local_synchronization=True)
        return groups[ranks]

    def among_neighbours(self, size: int) -> "Topology":
        return replace(self, shard_group=self.derived_group(size), replicate_group=None)

    def buffer(self, comm: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Memory for a collective, from where `comm` or the backend wants it."""
        numel = torch.Size(shape).numel()
        if comm is not None:
            return comm.allocate((numel,), dtype=dtype, device=self.device).view(shape)
        if self.allocates_in_group and self.shard_group is not None:
            backend: Any = self.shard_group._get_backend(self.device)
            if backend.supports_tensor_alloc(self.device):
                return backend.allocate_tensor(numel, dtype=dtype, device=self.device).view(shape)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def all_gather(self, grid: torch.Tensor) -> None:
        """Fill each row of `grid` from the rank of that index, in place."""
        if self.shard_group is not None:
            gather = self.gather_comm or getattr(dist, _ALL_GATHER)
            gather(grid.view(-1), grid[self.shard_rank], group=self.shard_group)

    def reduce_scatter(self, total: torch.Tensor, grid: torch.Tensor) -> None:
        """Sum this rank's row of every rank's `grid`, replicas included, into `total`."""
        if self.shard_group is None:
            total.copy_(grid[0])
        else:
            scatter = self.reduce_comm or getattr(dist, _REDUCE_SCATTER)
            scatter(total, grid.view(-1), op=dist.ReduceOp.SUM, group=self.reduce_group or self.shard_group)
        if self.replicate_group is not None and self.replica_comm is not None:
            self.replica_comm(total, group=self.replicate_group, op=dist.ReduceOp.SUM)
        elif self.replicate_group is not None:
            dist.all_reduce(total, group=self.replicate_group)

    def all_max(self, tensor: torch.Tensor) -> torch.Tensor:
        for group in self.groups:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=group)
        return tensor


def indexed(device: torch.device) -> torch.device:
    """`device` as tensors report it: an accelerator has an index and the CPU has none."""
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def default_device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def default_mesh() -> DeviceMesh:
    """A mesh of all ranks, starting the default process group from the environment if there is none."""
    device_type = default_device_type()
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device_type))
    return init_device_mesh(device_type, (dist.get_world_size(),))
