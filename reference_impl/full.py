"""A parameter in use: the gathered tensor that stands in for the shard inside its modules."""

import torch
from torch import nn

from .shard import ShardedParameter, Slot, find_shard


class FullParameter:
    """A leaf tensor whose memory comes and goes.

    Autograd saves this tensor in forward and reads it in backward. Between the two its storage is
    resized to nothing, which frees the memory however many views of it the graph holds.
    """

    def __init__(self, shard: ShardedParameter, slots: list[Slot], dtype: torch.dtype) -> None:
        layout = shard.layout
        self.shard = shard
        self.slots = slots
        with torch.inference_mode(False), torch.no_grad():  # It outlives the mode of the first forward.
            shape = (layout.topology.shard_size, layout.padded_numel)
            self.grid = torch.empty(shape, dtype=dtype, device=layout.topology.device)
            # `.data` has a version counter of its own, so autograd takes a refill for no modification.
            local = layout.from_grid(self.grid.data)
            self.param = nn.Parameter(layout.distribute(local), shard.param.requires_grad)
        vars(self.param).update(vars(shard.param))
        self.storage = self.grid.untyped_storage()
        self._bytes = self.storage.nbytes()

    def allocate(self) -> None:
        if self.storage.nbytes() != self._bytes:
            self.storage.resize_(self._bytes)

    def free(self) -> None:
        self.storage.resize_(0)

    def expose(self) -> None:
        """Take the shard's place in the modules, with the flag and hooks that the shard has now."""
        source = self.shard.param
        self.param.requires_grad = source.requires_grad
        if source._backward_hooks is not self.param._backward_hooks:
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
        grad = self.shard.layout.local(grad)
        if grad.is_sparse:
            grad = grad.to_dense()
        return grad if earlier is None else earlier.to(dtype).add_(grad)
