"""A parameter in use: the gathered tensor that stands in for the shard inside its modules."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .gather import Band
from .shard import ShardedParameter, Slot, copy_attributes, find_shard
from .topology import Topology


class FullParameter:
    """A leaf tensor whose memory comes and goes.

    Autograd saves this tensor in forward and reads it in backward. Between the two its storage is
    resized to nothing, which frees the memory however many views of it the graph holds.
    """

    def __init__(self, shard: ShardedParameter, slots: list[Slot], dtype: torch.dtype) -> None:
        self.shard = shard
        self.slots = slots
        self.dtype = dtype
        self.storages: dict[torch.UntypedStorage, int] = {}  # With their sizes when in use.
        self._slice: Band | None = None
        self._home: torch.Tensor | None = None  # Where a plain parameter's data belongs.
        with torch.inference_mode(False), torch.no_grad():  # It outlives the mode of the first forward.
            self._create()
        self.free()

    @property
    def grad_dtype(self) -> torch.dtype:
        """What its gradient is summed in, unless the precision policy says otherwise."""
        if self.shard.config.reduces_in_own_dtype:
            return self.shard.grad_dtype
        return self.dtype if self.shard.grad_dtype == self.shard.param.dtype else self.shard.grad_dtype

    def _create(self) -> None:
        layout = self.shard.layout
        shape = (layout.topology.shard_size, layout.padded_numel)
        self.grid = torch.empty(shape, dtype=self.dtype, device=layout.topology.device)
        self._own(self.grid)
        # `.data` has a version counter of its own, so autograd takes a refill for no modification.
        self._become(layout.from_grid(self.grid.data))
        self._home = self.param.data if type(self.param) is nn.Parameter else None

    def _own(self, tensor: torch.Tensor) -> None:
        self.storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()

    def _become(self, local: torch.Tensor) -> None:
        annotation = self.shard.annotation
        data = local if annotation else self.shard.layout.distribute(local)
        self.param = nn.Parameter(data, self.shard.param.requires_grad)
        copy_attributes(self.param, self.shard.param)
        if annotation:
            annotation.complete(self.param)

    def bands(self, data: torch.Tensor, topology: Topology) -> list[Band]:
        """What this rank sends, given its shard."""
        if self._slice is not None:
            return [self._slice]
        return [Band(self.shard.layout.pad(data), self.shard.layout.padded_numel, self.dtype, topology)]

    def allocate(self) -> list[torch.Tensor]:
        """Return where the gather of each of the `bands` belongs."""
        self._restore_storages()
        self._bring_home()
        if self._slice is not None:
            return [self.grid.view(self._slice.topology.shard_size, -1)]
        return [self.shard.layout.by_rank(self.grid)]

    def _restore_storages(self) -> None:
        for storage, size in self.storages.items():
            if storage.nbytes() != size:
                storage.resize_(size)

    def _bring_home(self) -> None:
        """A module may move its weights, as cuDNN's recurrent layers do. No later gather would reach them."""
        if self._home is not None and self.param.untyped_storage() is not self._home.untyped_storage():
            self.param.data = self._home

    def finish(self) -> None:
        """The gather has arrived."""
        if self._slice is None:
            self.shard.layout.close_gaps(self.grid)
        self.drop_slice()

    def keep_slice(self, neighbours: Topology) -> None:
        """Keep enough for the next gather to need only these few ranks."""
        data = self.grid.view(neighbours.shard_size, -1)[neighbours.shard_rank].clone()
        self._slice = Band(data, data.numel(), self.dtype, neighbours)

    def drop_slice(self) -> None:
        self._slice = None

    def free(self) -> None:
        self._bring_home()
        for storage in self.storages:
            storage.resize_(0)

    def expose(self) -> None:
        """Take the shard's place in the modules, with the flag and hooks that the shard has now."""
        source = self.shard.param
        self.param.requires_grad = source.requires_grad
        if source._backward_hooks is not None:
            self.param._backward_hooks = source._backward_hooks
        for table, name in self.slots:
            if find_shard(table.get(name)) is not self.shard:
                raise RuntimeError(
                    f"The parameter {name!r} was replaced after it had been sharded. "
                    "Assign and tie parameters before applying FSDP."
                )
            table[name] = self.param
        self.shard.stand_ins.append((self.param, self.slots))

    def hide(self) -> None:
        self.shard.remove_stand_in(self.param)

    def take_grad(self, dtype: torch.dtype) -> torch.Tensor | None:
        """All of this rank's gradient that has not been reduced yet, summed in `dtype`."""
        grad, self.param.grad = self.param.grad, None
        earlier = self.shard.take_unsynced()
        if grad is None:
            return earlier
        if self.shard.annotation:
            grad = self.shard.annotation.gradient(grad)
        grad = self.shard.layout.local(grad.to(dtype) if isinstance(grad, DTensor) else grad)
        if grad.is_sparse:
            grad = grad.to_dense()
        return grad if earlier is None else earlier.to(dtype).add_(grad)
