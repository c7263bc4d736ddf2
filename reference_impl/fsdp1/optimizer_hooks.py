"""Shows plain shards in an optimizer's state as DTensors, from its first step on."""

from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core.shard import ShardedParameter, find_shard
from ..state.model import shape_of
from ..state.optimizer import is_elementwise
from .views import as_dtensor

_seen: WeakSet[Optimizer] = WeakSet()


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_watch)


def _watch(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _seen:
        return
    _seen.add(optimizer)
    # `torch.distributed.checkpoint` would take plain shards in the state for replicas. It always steps first.
    if any(shard for _, shard in _shards_of(optimizer)):
        optimizer.register_state_dict_post_hook(_show_dtensors)
        optimizer.register_load_state_dict_post_hook(_keep_plain)
        _keep_plain(optimizer)


def _shards_of(optimizer: Optimizer) -> list[tuple[torch.Tensor, ShardedParameter | None]]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    pairs = zip(params, map(find_shard, params), strict=True)
    return [(param, shard if shard and shard.distribution is None else None) for param, shard in pairs]


def _show_dtensors(optimizer: Optimizer, state: dict[str, Any]) -> None:
    shards = _shards_of(optimizer)
    for index, (param, shard) in enumerate(shards):
        if shard is not None and (entries := state["state"].get(index)) is not None:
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
