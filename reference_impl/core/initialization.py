"""Give a unit's parameters their first values, just before they are sharded.

Only one unit is whole at a time, so a model that starts on the meta device is never held in full.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .shard import Slot, find_shard, inherit

InitFn = Callable[[nn.Module], None]


def reset_parameters(module: nn.Module) -> None:
    """The default `param_init_fn`."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is None:
        raise AttributeError(
            f"{type(module).__name__} is on the meta device and has no reset_parameters(). "
            "Define that method, or pass param_init_fn."
        )
    reset()


def materialize(
    modules: Iterable[nn.Module], slots: Sequence[Slot], init: InitFn, device: torch.device
) -> None:
    """Allocate the meta tensors in `slots` and run `init` on their modules, keeping ties.

    Every rank draws each whole tensor and later keeps other rows of it, so shards differ even where
    the ranks' seeds are equal.
    """
    originals = [table[name] for table, name in slots]
    real: dict[torch.Tensor, torch.Tensor] = {}
    tables = set()
    for (table, name), old in zip(slots, originals, strict=True):
        if old.is_meta:
            if old not in real:
                real[old] = _allocate(old, device)
            table[name] = real[old]
            tables.add(id(table))
    with torch.no_grad():
        for module in modules:
            if id(module._parameters) in tables or id(module._buffers) in tables:
                init(module)
    # `init` may have assigned new tensors. Tied slots all get the one from the last of them.
    real = {old: table[name] for (table, name), old in zip(slots, originals, strict=True)}
    for (table, name), old in zip(slots, originals, strict=True):
        # A parameter that an earlier unit has sharded keeps the values that it got there.
        table[name] = old if find_shard(old) else real[old]


def _allocate(meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = torch.empty_like(meta, device=device)
    if not isinstance(meta, nn.Parameter):
        return tensor
    param = nn.Parameter(tensor, meta.requires_grad)
    inherit(param, meta)
    return param


@torch.no_grad()
def broadcast(
    tensors: Iterable[torch.Tensor], groups: Sequence[dist.ProcessGroup], device: torch.device
) -> None:
    """Overwrite `tensors` with the values of the rank that comes first in all of `groups`."""
    for tensor in tensors:
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor.detach()
        staged = local.to(device).contiguous()
        for group in groups:
            dist.broadcast(staged, dist.get_global_rank(group, 0), group=group)
        if staged is not local:
            local.copy_(staged)
