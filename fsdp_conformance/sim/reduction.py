"""NCCL's reductions, on a backend that knows only some of them."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist

_COMBINE: dict[str, Any] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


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
        self._plain_kind = dist.ReduceOp.SUM if is_sum else self._kind

    @property
    def for_backend(self) -> dist.ReduceOp:
        return dist.ReduceOp(self._plain_kind)

    def of_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Every rank's contribution, reduced. Each step is rounded, as in a ring."""
        return functools.reduce(_COMBINE[self._plain_kind.name], rows.unbind())

    def contribution(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's values, flat, dense and ready to be reduced."""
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
        return tensor.flatten().contiguous()

    def store(self, reduced: torch.Tensor, output: torch.Tensor) -> None:
        if self._kind == dist.ReduceOp.AVG and not self._divides_first(output):
            is_integer = not (output.is_floating_point() or output.is_complex())
            reduced = reduced.div(self._group_size, rounding_mode="trunc" if is_integer else None)
        output.copy_(reduced.view(output.shape))

    def _divides_first(self, tensor: torch.Tensor) -> bool:
        # NCCL's average of float16 values does not overflow when only their sum would.
        return self._kind == dist.ReduceOp.AVG and tensor.dtype == torch.float16
