"""Lets gloo carry any device's tensors, by copying them through the host.

Ranks that share a GPU cannot use NCCL, and gloo's own support for GPU tensors has gaps: its coalesced
all-gather, which `DTensor.full_tensor` uses, reads device memory as if it were the host's.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from fsdp_conformance.sim.transport import OPERATORS

_ON_HOST = torch.DispatchKeySet(torch.DispatchKey.CPU)
#: NCCL takes these operators' tensors as flat memory, where gloo insists on certain shapes.
_FLAT = (
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
)


@cache
def stage_through_host(device_type: str) -> torch.library.Library:
    """From now on, this device's collectives block, and run on their group's backend for the CPU."""
    if device_type not in dist.Backend.backend_capability["gloo"]:
        dist.Backend.backend_capability["gloo"].append(device_type)
    library = torch.library.Library("c10d", "IMPL")
    for name in OPERATORS:
        kernel = _staging_kernel(name)
        library.impl(name, kernel, torch._C._dispatch_key_for_device(device_type), allow_override=True)
    return library


def _staging_kernel(name: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.data.cpu().contiguous()
        return copy.flatten() if name in _FLAT else copy

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # Blocking copies on the current stream order the collective as NCCL would.
        on_host = tree_map_only(torch.Tensor, to_host, args)
        result = operator.redispatch(_ON_HOST, *on_host, **kwargs)
        if name == "send":
            return result  # two ranks may both send before they receive
        returns_outputs = isinstance(result, tuple)
        dist.Work.unbox(result[1] if returns_outputs else result).wait()
        # Every schema starts with what it writes.
        for tensor, copy in zip(tree_leaves(args[0]), tree_leaves(on_host[0]), strict=True):
            tensor.data.copy_(copy.view(tensor.shape))
        return (args[0], _finished(args[0])) if returns_outputs else _finished(args[0])

    return kernel


def _finished(outputs: Any) -> torch.ScriptObject:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(tree_leaves(outputs))
    work: Any = torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
    return work.boxed()
