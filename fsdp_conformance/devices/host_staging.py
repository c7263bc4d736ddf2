"""Lets gloo carry any device's tensors, by copying them through the host.

Ranks that share a GPU cannot use NCCL, and gloo's own support for GPU tensors has gaps: its coalesced
all-gather, which `DTensor.full_tensor` uses, reads device memory as if it were the host's. `sim`'s transport,
which needs no `sim`, supplies what NCCL can do and gloo cannot.
"""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from fsdp_conformance.imports.patching import intercept
from fsdp_conformance.sim.reduction import Reduction
from fsdp_conformance.sim.transport import OPERATORS, Call, check_one_device, check_sizes, tensors_in

#: The factor of the PREMUL_SUM that this thread is issuing.
_issuing = threading.local()


@cache
def stage_through_host(device_type: str) -> torch.library.Library:
    """From now on, this device's collectives block, and run on their group's backend for the CPU."""
    if device_type not in dist.Backend.backend_capability["gloo"]:
        dist.Backend.backend_capability["gloo"].append(device_type)
    library = torch.library.Library("c10d", "IMPL")
    for name in OPERATORS:
        kernel = _staging_kernel(name, is_for_nccl=device_type in ("cuda", "sim"))
        library.impl(name, kernel, torch._C._dispatch_key_for_device(device_type), allow_override=True)
    for name in [name for name in vars(dist.ProcessGroup) if "reduce" in name and "__" not in name]:
        intercept(dist.ProcessGroup, name, _note_factor)
    return library


def present_as_the_devices_backend(device_type: str) -> None:
    """PyTorch's helpers put loaded tensors where the group's backend is at home, and gloo is on the CPU."""
    dist.distributed_c10d._get_pg_default_device = lambda group=None: torch.device(device_type)


def _note_factor(issue: "partial[Any]", *args: Any) -> Any:
    """A kernel gets the reduction as an opaque object, which tells its kind but not its factor."""
    for argument in (*args, *issue.keywords.values()):
        if isinstance(reduction := getattr(argument, "reduceOp", None), dist.ReduceOp):
            _issuing.factor = reduction.__getstate__()[1]  # type: ignore[index]
    return issue()


def _staging_kernel(name: str, is_for_nccl: bool) -> Callable[..., Any]:
    schema = getattr(torch.ops.c10d, name).default._schema
    defaults = {argument.name: argument.default_value for argument in schema.arguments}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        check_one_device(f"c10d::{name}", tensors_in(list(args[:2])))
        # Blocking copies on the current stream order the collective as NCCL would.
        on_host = tree_map_only(torch.Tensor, lambda tensor: tensor.data.cpu().contiguous(), args)
        arguments = {**defaults, **dict(zip(defaults, on_host, strict=False)), **kwargs}
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        if "reduce_op" in arguments:
            factor = getattr(_issuing, "factor", 1.0)
            arguments["reduce_op"] = Reduction(arguments["reduce_op"].op(), factor, group.size(), is_for_nccl)
        check_sizes(name, call := Call(group, torch.device("cpu"), arguments))
        transfer: Any = OPERATORS[name](call)
        if name == "send":
            return transfer.boxed()  # two ranks may both send before they receive
        if transfer is not None:
            transfer.wait()
        # Every schema starts with what it writes.
        for tensor, copy in zip(tree_leaves(args[0]), tree_leaves(on_host[0]), strict=True):
            tensor.data.copy_(copy)
        return (args[0], _finished(args[0])) if len(schema.returns) == 2 else _finished(args[0])

    return kernel


def _finished(outputs: Any) -> torch.ScriptObject:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(tree_leaves(outputs))
    work: Any = torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
    return work.boxed()
