"""What happens to an optimizer of shards at its first step, which is when the engine learns of it."""

from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..optimizer_state import is_elementwise
from ..shard import ShardedParameter, find_shard
from ..state import shape_of
from .views import as_dtensor, viewed

_seen: WeakSet[Optimizer] = WeakSet()


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_watch)


def _watch(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _seen:
        return
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (
                (shard := find_shard(param))
                and shard.distribution
                and param.grad is None
                and shard.param.grad is not None
            ):
                raise RuntimeError(
                    "This optimizer holds parameters from before fully_shard, which get no gradients. "
                    "Build it afterwards."
                )
    _seen.add(optimizer)
    # `torch.distributed.checkpoint` would take plain shards in the state for replicas. It always steps first.
    if any(shard for _, shard in _shards_of(optimizer)):
        optimizer.register_state_dict_post_hook(_show_dtensors)
        optimizer.register_load_state_dict_post_hook(_keep_plain)
        _keep_plain(optimizer)


def _shards_of(optimizer: Optimizer) -> list[tuple[torch.Tensor, ShardedParameter | None]]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [(param, shard if (shard := find_shard(param)) in viewed else None) for param in params]


def _show_dtensors(optimizer: Optimizer, state: dict[str, Any]) -> None:
    shards = _shards_of(optimizer)
    for index, entries in state["state"].items():
        param, shard = shards[index]
        if shard is not None:
            state["state"][index] = {
                key: as_dtensor(shard, value) if is_elementwise(key, shape_of(value), param.shape) else value
                for key, value in entries.items()
            }


def _keep_plain(optimizer: Optimizer) -> None:
    for param, shard in _shards_of(optimizer):
        entries = optimizer.state.get(param, {})
        for key, value in entries.items():
            if shard is not None and is_elementwise(key, shape_of(value), shard.layout.whole_shape):
                entries[key] = shard.unwrap(value)
