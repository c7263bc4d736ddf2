"""Moves a collective's data: the group's own backend works on CPU aliases, helped where NCCL can do more.

The backend is called directly, so a collective passes the dispatcher only once. Its bindings also release
the GIL, which gloo's threads need in order to drop the tensors of the collective before.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from fsdp_conformance.sim.local_links import MOST_BYTES, links_of
from fsdp_conformance.sim.reduction import Reduction


class Call:
    """One collective. `arguments` follows the operator's schema, with CPU aliases for its tensors."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, arguments: dict[str, Any]) -> None:
        self.group = group
        backend: Any = group._get_backend(device)
        self.backend = backend
        self.arguments = arguments
        self.operands = list(arguments.values())[:2]
        self.rank: int = backend.rank()
        self.size: int = backend.size()

    def gather_directly(self, kind: bytes, output: torch.Tensor, part: torch.Tensor) -> bool:
        links = links_of(self.group, self.backend) if self.arguments.get("timeout", -1) < 0 else None
        return links is not None and links.gather(kind, output, part)

    def options(self, kind: Callable[[], Any], **fields: Any) -> Any:
        options = kind()
        if (milliseconds := self.arguments.get("timeout", -1)) >= 0:
            options.timeout = timedelta(milliseconds=milliseconds)
        for name, value in fields.items():
            setattr(options, name, value)
        return options


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _as_bytes(dense: torch.Tensor) -> torch.Tensor:
    """NCCL moves memory as it lies, whatever the shape or the dtype."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def check_one_device(op: str, tensors: list[torch.Tensor]) -> None:
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        kind = next(device.type for device in devices if device.type != "cpu")
        found = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"Tensors must be on one {kind} device, but {op} got {found}")


def check_sizes(name: str, call: Call) -> None:
    """Of a flat gather or scatter. NCCL does so as it is called, before anything moves."""
    move = _MOVES[name]
    if move is _gather_flat and call.arguments["root_rank"] == call.rank:
        _check_pair(call.operands[0], call.operands[1], call.size, ("output", "input"))
    if move in (_all_gather_flat, _reduce_scatter_flat):
        for output, source in zip(*map(tensors_in, call.operands), strict=True):
            if move is _all_gather_flat:
                _check_pair(output, source, call.size, ("output", "input"))
            else:
                _check_pair(source, output, call.size, ("input", "output"))


def _check_pair(whole: torch.Tensor, part: torch.Tensor, group_size: int, roles: tuple[str, str]) -> None:
    if whole.dtype != part.dtype:
        raise TypeError(f"{roles[0]} tensor must have the same type as {roles[1]} tensor")
    if whole.numel() != part.numel() * group_size:
        raise ValueError(
            f"{roles[0]} tensor size must be equal to world_size times {roles[1]} tensor size, "
            f"but got {whole.numel()} and {group_size} x {part.numel()} elements"
        )


def _check_list(parts: list[torch.Tensor], own: torch.Tensor, call: Call) -> None:
    if len(parts) != call.size:
        raise ValueError(f"Expected a list of {call.size} tensors, one for each rank, but got {len(parts)}")
    if any(part.dtype != own.dtype for part in parts):
        raise TypeError("All tensors of a collective must have the same type")
    if (listed := parts[call.rank].numel()) != own.numel():
        raise ValueError(
            f"This rank's tensor has {own.numel()} elements, but its place in the list has {listed}"
        )


def _barrier(call: Call) -> None:
    call.backend.barrier(call.options(c10d.BarrierOptions)).wait()


def _send(call: Call) -> dist.Work:
    (tensor,) = call.arguments["tensors"]
    return call.backend.send([_as_bytes(tensor)], call.arguments["dst"], call.arguments["tag"])


def _receive(call: Call) -> dist.Work:
    (tensor,) = call.arguments["tensors"]
    return call.backend.recv([_as_bytes(tensor)], call.arguments["src"], call.arguments["tag"])


def _broadcast(call: Call) -> None:
    (tensor,) = call.arguments["tensors"]
    options = call.options(c10d.BroadcastOptions, rootRank=call.arguments["root_rank"])
    call.backend.broadcast([_as_bytes(tensor)], options).wait()


def _gather(call: Call) -> None:
    options = call.options(c10d.GatherOptions, rootRank=call.arguments["root_rank"])
    call.backend.gather(*call.operands, options).wait()


def _gather_flat(call: Call) -> None:
    """Only the root's output has a size."""
    output, part = call.operands
    is_root = call.arguments["root_rank"] == call.rank
    rows = [list(_as_bytes(output).view(call.size, part.nbytes))] if is_root else []
    call.operands = [rows, [_as_bytes(part)]]
    _gather(call)


def _scatter(call: Call) -> None:
    options = call.options(c10d.ScatterOptions, rootRank=call.arguments["root_rank"])
    call.backend.scatter(*call.operands, options).wait()


def _gather_bytes(call: Call, output: torch.Tensor, part: torch.Tensor) -> None:
    if call.gather_directly(b"g", output, part):
        return
    rows = list(_as_bytes(output).view(call.size, part.nbytes))
    call.backend.allgather([rows], [_as_bytes(part)], call.options(c10d.AllgatherOptions)).wait()


def _all_gather_flat(call: Call) -> None:
    for output, part in zip(*map(tensors_in, call.operands), strict=True):
        _gather_bytes(call, output, part)


def _all_gather_list(call: Call) -> None:
    """The parts may differ in size, so each is padded to the largest."""
    for outputs, part in zip(*call.operands, strict=True):
        _check_list(outputs, part, call)
        padded = part.new_zeros(max(output.numel() for output in outputs))
        padded[: part.numel()] = part.flatten()
        gathered = part.new_zeros(call.size, padded.numel())
        _gather_bytes(call, gathered, padded)
        for output, row in zip(outputs, gathered, strict=True):
            output.copy_(row[: output.numel()].view(output.shape))


def _all_gather_by_rank(call: Call) -> None:
    """The outputs come as one list for each rank, rather than one for each input."""
    by_rank, parts = call.operands
    call.operands = [list(zip(*by_rank, strict=True)), parts]
    _all_gather_list(call)


def _reduced(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    reduction: Reduction = call.arguments["reduce_op"]
    values = reduction.contribution(tensor)
    rows = values.new_empty(call.size, values.numel() if values.nbytes <= MOST_BYTES else 0)
    if call.gather_directly(b"r", rows, values):
        return reduction.of_rows(rows)
    if reduction.is_extreme:  # NCCL's extremes pass over a NaN, and the backend's need not.
        _gather_bytes(call, rows := values.new_empty(call.size, values.numel()), values)
        return reduction.of_rows(rows)
    values, kind = reduction.for_backend(values)
    call.backend.allreduce([values], call.options(c10d.AllreduceOptions, reduceOp=kind)).wait()
    return values


def _reduce(call: Call) -> None:
    for tensor in call.arguments["tensors"]:
        values = _reduced(call, tensor)
        if call.arguments.get("root_rank", call.rank) == call.rank:
            call.arguments["reduce_op"].store(values, tensor)


def _reduce_scatter_flat(call: Call) -> None:
    for output, whole in zip(*map(tensors_in, call.operands), strict=True):
        rows = _reduced(call, whole).view(call.size, output.numel())
        call.arguments["reduce_op"].store(rows[call.rank], output)


def _reduce_scatter_list(call: Call) -> None:
    (output,), (parts,) = call.operands
    _check_list(parts, output, call)
    values = _reduced(call, torch.cat([part.flatten() for part in parts]))
    call.arguments["reduce_op"].store(values.split([part.numel() for part in parts])[call.rank], output)


def _all_to_all_flat(call: Call) -> None:
    sizes = call.arguments["output_split_sizes"], call.arguments["input_split_sizes"]
    call.backend.alltoall_base(*call.operands, *sizes, call.options(c10d.AllToAllOptions)).wait()


def _all_to_all_list(call: Call) -> None:
    """The parts may differ in size, which gloo allows only in the flat form."""
    outputs, inputs = ([_as_bytes(tensor) for tensor in tensors] for tensors in call.operands)
    sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, inputs)]
    received = torch.cat(outputs)
    call.backend.alltoall_base(received, torch.cat(inputs), *sizes, call.options(c10d.AllToAllOptions)).wait()
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


# Each carries out its collective, except that a send or a receive is only started and returns its handle.
_MOVES: dict[str, Callable[[Call], dist.Work | None]] = {
    "broadcast_": _broadcast,
    "allreduce_": _reduce,
    "allreduce_coalesced_": _reduce,
    "reduce_": _reduce,
    "allgather_": _all_gather_list,
    "_allgather_base_": _all_gather_flat,
    "allgather_into_tensor_coalesced_": _all_gather_flat,
    "allgather_coalesced_": _all_gather_by_rank,
    "reduce_scatter_": _reduce_scatter_list,
    "_reduce_scatter_base_": _reduce_scatter_flat,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_flat,
    "gather_": _gather,
    "scatter_": _scatter,
    "alltoall_": _all_to_all_list,
    "alltoall_base_": _all_to_all_flat,
    "send": _send,
    "recv_": _receive,
    "barrier": _barrier,
}
if hasattr(torch.ops.c10d, "gather_into_tensor_"):
    _MOVES["gather_into_tensor_"] = _gather_flat
#: Dataless mode puts its stand-ins here.
OPERATORS = dict(_MOVES)
