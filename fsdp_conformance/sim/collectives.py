"""The device's kernels for collectives: NCCL's argument checks and stream order, around `transport`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fsdp_conformance.sim import device_module, transport
from fsdp_conformance.sim.deferral import await_collectives, defer_collective, is_deferred
from fsdp_conformance.sim.names import BACKEND
from fsdp_conformance.sim.reduction import Reduction

_library = torch.library.Library("c10d", "IMPL")
#: `ncclDataType` in PyTorch's NCCLUtils.hpp. Complex tensors arrive as real ones.
_DTYPES = frozenset(
    {torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz}
)


def register(key: str = "PrivateUse1") -> None:
    """In dataless mode these kernels also take the CPU's tensors."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in transport.OPERATORS:
            _library.impl(name, _kernel(name), key)


def end_of_group_stream(group: dist.ProcessGroup) -> dist.Work:
    """A handle on everything that the group has launched asynchronously so far."""
    index = device_module.current_device()
    stream = _group_stream(group.group_name, index, None)
    return dist.Work.unbox(
        torch.ops.sim.launch_collective("c10d::coalesced", [], [], index, stream, None, "")
    )


@functools.cache
def _group_stream(group_name: str, device_index: int, peer: int | None) -> int:
    """Like NCCL, a group has one stream for its collectives and one for each peer that it talks to."""
    return device_module.Stream(device_index).stream_id


def _kernel(name: str) -> Callable[..., Any]:
    schema = getattr(torch.ops.c10d, name).default._schema
    defaults = {argument.name: argument.default_value for argument in schema.arguments}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        with torch._C.DisableTorchFunction():
            work = _barrier(arguments) if name == "barrier" else _launch(name, arguments)
        return (args[0], work) if len(schema.returns) == 2 else work

    return kernel


def _launch(name: str, arguments: dict[str, Any]) -> torch.ScriptObject:
    op = f"c10d::{name}"
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    keys = list(arguments)[:2]
    operands = [arguments[key] for key in keys]
    first, second = map(transport.tensors_in, operands)
    inputs, outputs = (first, []) if _only_reads(name, arguments, group) else (second, first)
    device = _check_tensors(op, operands, [*first, *second])
    if "reduce_op" in arguments:
        kind, factor, factor_tensor = torch.ops.sim.describe_reduction.default(arguments["reduce_op"])
        if factor_tensor is not None:
            inputs += [] if factor_tensor.is_cpu else [factor_tensor]
            factor = _to_host(factor_tensor, op)
        arguments["reduce_op"] = Reduction(kind, factor, group.size())
    on_host = arguments | {key: _to_host(arguments[key], op) for key in keys}
    transport.check_sizes(name, call := transport.Call(group, device, on_host))
    move = functools.partial(transport.OPERATORS[name], call)
    if device.type == "cpu":
        move()
        return _nothing_to_wait_for(op, device_module.current_device())
    peer = arguments.get("dst", arguments.get("src"))
    stream = _group_stream(group.group_name, device.index, peer) if arguments.get("async_op", True) else None
    transfer, communicator = None, str(group.group_name)
    if group.size() == 1:  # NCCL then only copies, and does not follow the group's work on other streams.
        communicator += f" {device_module.current_stream(device).stream_id if stream is None else stream}"
    if is_deferred() and peer is None:
        defer_collective(communicator, device.index, stream, move)
    else:
        if is_deferred():  # Sends and receives are not deferred.
            device_module.current_stream(device).synchronize()
        transfer = move()
    boxed_transfer = None if transfer is None else transfer.boxed()
    return torch.ops.sim.launch_collective.default(
        op, inputs, outputs, device.index, stream, boxed_transfer, communicator if peer is None else ""
    )


def _barrier(arguments: dict[str, Any]) -> torch.ScriptObject:
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    device = arguments["tensor"].device
    if is_deferred():
        await_collectives(group.group_name)
    transport.OPERATORS["barrier"](transport.Call(group, device, arguments))
    # NCCL's barrier drains the current stream. Gloo's does not.
    backends = dist.distributed_c10d._world.pg_backend_config.get(group, BACKEND)
    if device.type == "cpu":
        return _nothing_to_wait_for("c10d::barrier", device_module.current_device())
    if BACKEND in backends or dist.Backend.NCCL in backends:  # The redirect gives it NCCL's name.
        device_module.current_stream(device).synchronize()
    return _nothing_to_wait_for("c10d::barrier", device.index)


def _nothing_to_wait_for(op: str, device_index: int) -> torch.ScriptObject:
    return torch.ops.sim.launch_collective.default(op, [], [], device_index, None, None, "")


def _only_reads(name: str, arguments: dict[str, Any], group: dist.ProcessGroup) -> bool:
    """Otherwise a schema starts with what it writes and then what it reads, or with one list for both."""
    if name in ("broadcast_", "reduce_"):
        return (arguments["root_rank"] == group.rank()) == (name == "broadcast_")
    return name == "send"


def _check_tensors(op: str, operands: list[Any], tensors: list[torch.Tensor]) -> torch.device:
    """Return the one device that all the tensors are on."""
    transport.check_one_device(op, tensors)
    for dtype in {tensor.dtype for tensor in tensors if not tensor.is_complex()} - _DTYPES:
        raise TypeError(f"Input tensor data type is not supported for NCCL process group, or on sim: {dtype}")
    for operand in operands:
        # NCCL copies lists of lists through a flat buffer, so any layout will do for them.
        for tensor in operand if isinstance(operand, list) else [operand]:
            if isinstance(tensor, torch.Tensor) and not (tensor.is_contiguous() or _is_dense(tensor, op)):
                raise ValueError(f"Tensors must be contiguous, but {op} got strides {tensor.stride()}")
    return tensors[0].device


def _is_dense(tensor: torch.Tensor, op: str) -> bool:
    if op in ("c10d::send", "c10d::recv_"):
        return torch.ops.aten.is_non_overlapping_and_dense(tensor)
    formats = (torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=memory_format) for memory_format in formats)


def _to_host(value: Any, op: str) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.ops.sim.cpu_alias.default(value, op)
    return [_to_host(item, op) for item in value] if isinstance(value, list) else value
