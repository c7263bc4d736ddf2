"""Show the modules their full parameters for a while, outside forward and backward."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ..core.forward import ForwardPass
from ..core.gather import gather_now
from ..core.shard import ShardedParameter
from ..core.unit import Unit


@contextmanager
def summon(
    units: Mapping[Unit, ForwardPass],
    *,
    writeback: bool,
    rank0_only: bool,
    offload_to_cpu: bool,
    with_grads: bool,
) -> Iterator[None]:
    if writeback and rank0_only:
        raise NotImplementedError("writeback=True and rank0_only=True is not supported: pass writeback=False")
    for unit, forward_pass in units.items():
        if forward_pass.is_running:
            raise AssertionError("Cannot manually unshard parameters during forward/backward")
        if unit in forward_pass.summoned:
            raise AssertionError("Cannot manually unshard parameters when already unsharding parameters")
    seen: set[ShardedParameter] = set()  # A tied parameter is summoned once, with its first unit.
    with ExitStack() as stack:
        for unit, forward_pass in units.items():
            forward_pass.settle()
            shards = [shard for shard in unit.shards if shard not in seen]
            seen.update(shards)
            copies = _gather_copies(shards, offload_to_cpu, with_grads)
            if rank0_only and unit.config.topology.shard_rank != 0:
                copies = {}
            stack.enter_context(_standing_in(unit, forward_pass, copies, writeback, with_grads))
        yield


def _gather_copies(
    shards: list[ShardedParameter], to_cpu: bool, with_grads: bool
) -> dict[ShardedParameter, nn.Parameter]:
    """Unlike those that compute, these have the shards' own dtype, so writing back loses nothing."""

    def gather(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        layouts = [shard.layout for shard in shards]
        pairs = zip(layouts, gather_now(tensors, layouts), strict=True)
        return [layout.distribute(local.cpu() if to_cpu else local) for layout, local in pairs]

    params = [shard.param for shard in shards]
    copies = [nn.Parameter(full, p.requires_grad) for full, p in zip(gather([*params]), params, strict=True)]
    if with_grads:
        grads = gather([torch.zeros_like(param) if param.grad is None else param.grad for param in params])
        for copy, param, grad in zip(copies, params, grads, strict=True):
            copy.grad = None if param.grad is None else grad
    return dict(zip(shards, copies, strict=True))


@contextmanager
def _standing_in(
    unit: Unit,
    forward_pass: ForwardPass,
    copies: dict[ShardedParameter, nn.Parameter],
    writeback: bool,
    with_grads: bool,
) -> Iterator[None]:
    def save_edits() -> None:
        if writeback:
            _write_back(copies, with_grads=False)

    for shard, copy in copies.items():
        shard.mark(copy)
        shard.stand_ins.append((copy, shard.slots))
        shard.refill_slots()
    forward_pass.summoned[unit] = save_edits
    try:
        yield
    finally:
        del forward_pass.summoned[unit]
        forward_pass.settle()
        for shard, copy in copies.items():
            shard.remove_stand_in(copy)
        if writeback:
            _write_back(copies, with_grads)


@torch.no_grad()
def _write_back(copies: dict[ShardedParameter, nn.Parameter], with_grads: bool) -> None:
    for shard, copy in copies.items():
        shard.param.copy_(shard.layout.shard_of(copy))
        shard.param.requires_grad = copy.requires_grad
        if with_grads:
            shard.param.grad = None
            if copy.grad is not None:
                shard.add_grad(shard.layout.shard_of(copy.grad).clone())
