"""The two collectives on flat tensors, under any supported torch. 2.13 deprecated their earlier names."""

from typing import Any

import torch.distributed as dist

_IS_RENAMED = hasattr(dist, "all_gather_single")
ALL_GATHER = "all_gather_single" if _IS_RENAMED else "all_gather_into_tensor"
REDUCE_SCATTER = "reduce_scatter_single" if _IS_RENAMED else "reduce_scatter_tensor"


def all_gather_single(*args: Any, **kwargs: Any) -> Any:
    """Calls `torch.distributed.all_gather_single`, which was `all_gather_into_tensor`."""
    return getattr(dist, ALL_GATHER)(*args, **kwargs)


def reduce_scatter_single(*args: Any, **kwargs: Any) -> Any:
    """Calls `torch.distributed.reduce_scatter_single`, which was `reduce_scatter_tensor`."""
    return getattr(dist, REDUCE_SCATTER)(*args, **kwargs)
