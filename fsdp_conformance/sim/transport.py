"""Moves a collective's data: the group's own backend works on CPU aliases, helped where NCCL can do more.

PyTorch's original kernels are called directly, so a collective passes the dispatcher only once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

Arguments = dict[str, Any]

_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
_NO_TIMEOUT = -1

_original_kernels: dict[str, Any] = {}


def keep_original_kernels() -> None:
    for name in OPERATORS:
        _original_kernels[name] = torch.library.get_kernel(f"c10d::{name}", "PrivateUse1")


def run(name: str, arguments: Arguments, group: dist.ProcessGroup) -> torch.ScriptObject | None:
    """Carry out a collective. A send or a receive is only started, and its handle is returned."""
    return OPERATORS[name](name, arguments, group)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class Reduction:
    """A ReduceOp. AVG and PREMUL_SUM become a sum with a step before or after it."""

    def __init__(self, boxed: torch.ScriptObject, group_size: int) -> None:
        kind, self._factor, factor_tensor = torch.ops.sim.describe_reduction.default(boxed)
        self._kind = dist.ReduceOp.RedOpType(kind)
        if self._kind in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR):
            raise ValueError(f"Cannot use ReduceOp.{self._kind.name} on sim, as with NCCL")
        self._group_size = group_size
        self.device_operands: list[torch.Tensor] = []
        if factor_tensor is not None:
            self._factor = torch.ops.sim.cpu_alias.default(factor_tensor, "PREMUL_SUM").item()
            self.device_operands = [] if factor_tensor.is_cpu else [factor_tensor]
        is_sum = self._kind in (dist.ReduceOp.AVG, dist.ReduceOp.PREMUL_SUM)
        self.for_backend = torch.classes.c10d.ReduceOp() if is_sum else boxed

    def contribution(self, tensor: torch.Tensor) -> torch.Tensor:
        """A flat copy of this rank's values, ready to be reduced."""
        if self._kind == dist.ReduceOp.PREMUL_SUM:
            if not tensor.is_floating_point():
                raise TypeError(
                    f"PreMulSum Data type must be half, float, bfloat16 or double: {tensor.dtype}"
                )
            return tensor.flatten() * self._factor
        if self._divides_first(tensor):
            return tensor.flatten() / self._group_size
        if tensor.dtype == torch.bool:
            if self._kind == dist.ReduceOp.AVG:
                raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
            return tensor.flatten().to(torch.uint8)
        return tensor.flatten().clone()

    def store(self, reduced: torch.Tensor, output: torch.Tensor) -> None:
        if self._kind == dist.ReduceOp.AVG and not self._divides_first(output):
            is_integer = not (output.is_floating_point() or output.is_complex())
            reduced = reduced.div(self._group_size, rounding_mode="trunc" if is_integer else None)
        output.copy_(reduced.view(output.shape))

    def _divides_first(self, tensor: torch.Tensor) -> bool:
        # NCCL's average of float16 values does not overflow when only their sum would.
        return self._kind == dist.ReduceOp.AVG and tensor.dtype == torch.float16


def _start(name: str, *args: Any) -> torch.ScriptObject | None:
    result = _original_kernels[name].call_boxed(_KEYS, *args)
    return result[-1] if isinstance(result, tuple) else result


def _complete(name: str, *args: Any) -> None:
    if (work := _start(name, *args)) is not None:
        dist.Work.unbox(work).wait()


def _as_bytes(dense: torch.Tensor) -> torch.Tensor:
    """NCCL moves memory as it lies, whatever the shape or the dtype."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _operands(arguments: Arguments) -> list[Any]:
    return list(arguments.values())[:2]


def _check_pair(whole: torch.Tensor, part: torch.Tensor, group_size: int, roles: tuple[str, str]) -> None:
    if whole.dtype != part.dtype:
        raise TypeError(f"{roles[0]} tensor must have the same type as {roles[1]} tensor")
    if whole.numel() != part.numel() * group_size:
        raise ValueError(
            f"{roles[0]} tensor size must be equal to world_size times {roles[1]} tensor size, "
            f"but got {whole.numel()} and {group_size} x {part.numel()} elements"
        )


def _check_list(parts: list[torch.Tensor], own: torch.Tensor, group: dist.ProcessGroup) -> None:
    if len(parts) != group.size():
        raise ValueError(
            f"Expected a list of {group.size()} tensors, one for each rank, but got {len(parts)}"
        )
    if any(part.dtype != own.dtype for part in parts):
        raise TypeError("All tensors of a collective must have the same type")
    if (listed := parts[group.rank()].numel()) != own.numel():
        raise ValueError(
            f"This rank's tensor has {own.numel()} elements, but its place in the list has {listed}"
        )


def _unchanged(name: str, arguments: Arguments, group: dist.ProcessGroup) -> None:
    _complete(name, *arguments.values())


def _point_to_point(name: str, arguments: Arguments, group: dist.ProcessGroup) -> torch.ScriptObject | None:
    tensors, *rest = arguments.values()
    return _start(name, [_as_bytes(tensor) for tensor in tensors], *rest)


def _broadcast(name: str, arguments: Arguments, group: dist.ProcessGroup) -> None:
    tensors, *rest = arguments.values()
    _complete(name, [_as_bytes(tensor) for tensor in tensors], *rest)


def _gather_bytes(output: torch.Tensor, part: torch.Tensor, arguments: Arguments) -> None:
    timeout = arguments.get("timeout", _NO_TIMEOUT)
    _complete("_allgather_base_", output, part, arguments["process_group"], True, timeout)


def _all_gather_flat(name: str, arguments: Arguments, group: dist.ProcessGroup) -> None:
    for output, part in zip(*map(tensors_in, _operands(arguments)), strict=True):
        _check_pair(output, part, group.size(), ("output", "input"))
        _gather_bytes(_as_bytes(output), _as_bytes(part), arguments)


def _all_gather_list(name: str, arguments: Arguments, group: dist.ProcessGroup) -> None:
    """The parts may differ in size, so each is padded to the largest."""
    (outputs,), (part,) = _operands(arguments)
    _check_list(outputs, part, group)
    padded = part.new_zeros(max(output.numel() for output in outputs))
    padded[: part.numel()] = part.flatten()
    gathered = part.new_zeros(group.size(), padded.numel())
    _gather_bytes(_as_bytes(gathered), _as_bytes(padded), arguments)
    for output, row in zip(outputs, gathered, strict=True):
        output.copy_(row[: output.numel()].view(output.shape))


def _reduced(tensor: torch.Tensor, arguments: Arguments) -> torch.Tensor:
    reduction: Reduction = arguments["reduce_op"]
    values = reduction.contribution(tensor)
    group, timeout = arguments["process_group"], arguments["timeout"]
    _complete("allreduce_", [values], group, reduction.for_backend, None, True, timeout)
    return values


def _reduce(name: str, arguments: Arguments, group: dist.ProcessGroup) -> None:
    for tensor in arguments["tensors"]:
        values = _reduced(tensor, arguments)
        if arguments.get("root_rank", group.rank()) == group.rank():
            arguments["reduce_op"].store(values, tensor)


def _reduce_scatter_flat(name: str, arguments: Arguments, group: dist.ProcessGroup) -> None:
    for output, whole in zip(*map(tensors_in, _operands(arguments)), strict=True):
        _check_pair(whole, output, group.size(), ("input", "output"))
        rows = _reduced(whole, arguments).view(group.size(), output.numel())
        arguments["reduce_op"].store(rows[group.rank()], output)


def _reduce_scatter_list(name: str, arguments: Arguments, group: dist.ProcessGroup) -> None:
    (output,), (parts,) = _operands(arguments)
    _check_list(parts, output, group)
    values = _reduced(torch.cat([part.flatten() for part in parts]), arguments)
    arguments["reduce_op"].store(values.split([part.numel() for part in parts])[group.rank()], output)


def _all_to_all_list(name: str, arguments: Arguments, group: dist.ProcessGroup) -> None:
    """The parts may differ in size, which gloo allows only in the flat form."""
    outputs, inputs = ([_as_bytes(tensor) for tensor in tensors] for tensors in _operands(arguments))
    sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, inputs)]
    received = torch.cat(outputs)
    boxed_group, timeout = arguments["process_group"], arguments["timeout"]
    _complete("alltoall_base_", received, torch.cat(inputs), boxed_group, *sizes, True, timeout)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


OPERATORS: dict[str, Callable[[str, Arguments, dist.ProcessGroup], torch.ScriptObject | None]] = {
    "broadcast_": _broadcast,
    "allreduce_": _reduce,
    "allreduce_coalesced_": _reduce,
    "reduce_": _reduce,
    "allgather_": _all_gather_list,
    "_allgather_base_": _all_gather_flat,
    "allgather_into_tensor_coalesced_": _all_gather_flat,
    "allgather_coalesced_": _unchanged,
    "reduce_scatter_": _reduce_scatter_list,
    "_reduce_scatter_base_": _reduce_scatter_flat,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_flat,
    "gather_": _unchanged,
    "scatter_": _unchanged,
    "alltoall_": _all_to_all_list,
    "alltoall_base_": _unchanged,
    "send": _point_to_point,
    "recv_": _point_to_point,
    "barrier": _unchanged,
}
