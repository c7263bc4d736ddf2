"""Refuses an optimizer from before `fully_shard`, at its first step: only then does the engine see it."""

from functools import cache
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core.shard import find_shard

_seen: WeakSet[Optimizer] = WeakSet()


@cache
def refuse_stale_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _seen:
        return
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        shard = find_shard(param)
        if shard and shard.distribution and param.grad is None and shard.param.grad is not None:
            raise RuntimeError(
                "This optimizer holds parameters from before fully_shard, which get no gradients. "
                "Build it afterwards."
            )
    _seen.add(optimizer)
