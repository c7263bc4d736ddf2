"""NCCL's reductions, on a backend that knows only some of them."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from fsdp_conformance.spec.releases import Change

_COMBINE: dict[str, Any] = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.fmin, "MAX": torch.fmax}


class Reduction:
    """A ReduceOp. AVG and PREMUL_SUM become a sum with a step before or after it.

    With `is_for_nccl`, it also has the fault of PyTorch's binding of NCCL in the installed release.
    """

    def __init__(
        self, kind: int, factor: float | torch.Tensor, group_size: int, is_for_nccl: bool = True
    ) -> None:
        self._kind, self._factor, self._group_size = dist.ReduceOp.RedOpType(kind), factor, group_size
        if self._kind in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR):
            raise ValueError(f"Cannot use ReduceOp.{self._kind.name} with NCCL, or in its place")
        is_sum = self._kind in (dist.ReduceOp.AVG, dist.ReduceOp.PREMUL_SUM)
        self._plain_kind = dist.ReduceOp.SUM if is_sum else self._kind
        self._is_for_nccl = is_for_nccl

    @property
    def is_scaled_sum(self) -> bool:
        return self._kind == dist.ReduceOp.PREMUL_SUM

    @property
    def is_extreme(self) -> bool:
        return self._kind in (dist.ReduceOp.MIN, dist.ReduceOp.MAX)

    def misreads_factor(self, dtype: torch.dtype) -> bool:
        is_exposed = self._is_for_nccl and self.is_scaled_sum and dtype == torch.bfloat16
        return is_exposed and not Change.BFLOAT16_PREMUL_SUM.is_in(torch.__version__)

    def for_backend(self, values: torch.Tensor) -> tuple[torch.Tensor, dist.ReduceOp]:
        """A copy of a contribution for the backend to reduce in place, and how."""
        return values.clone(), dist.ReduceOp(self._plain_kind)

    def of_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Every rank's contribution, reduced. Each step is rounded, as in a ring."""
        return functools.reduce(_COMBINE[self._plain_kind.name], rows.unbind())

    def of_equal_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        """The result if every rank gave these values."""
        if tensor.itemsize == 1 or self._kind not in (dist.ReduceOp.SUM, dist.ReduceOp.PREMUL_SUM):
            return tensor.clone()
        return tensor * (self._group_size * float(self._factor) if self.is_scaled_sum else self._group_size)

    def contribution(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's values, flat, dense and ready to be reduced."""
        if tensor.is_floating_point() and tensor.itemsize == 1:
            tensor = tensor.float()  # The CPU has no arithmetic in float8.
        if self._kind == dist.ReduceOp.PREMUL_SUM:
            return tensor.flatten() * self._factor_in(tensor.dtype)
        if self._kind == dist.ReduceOp.AVG and _has_fractions(tensor):
            # So an average does not overflow where only the sum would, and a third is not quite a third.
            return tensor.flatten() * _rounded(1 / self._group_size, tensor.dtype.to_real())
        if tensor.dtype == torch.bool:
            if self._kind == dist.ReduceOp.AVG:
                raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
            return tensor.flatten().to(torch.uint8)
        return tensor.flatten().contiguous()

    def store(self, reduced: torch.Tensor, output: torch.Tensor) -> None:
        if self._kind == dist.ReduceOp.AVG and not _has_fractions(output):
            reduced = reduced.div(self._group_size, rounding_mode="trunc")
        output.copy_(reduced.view(output.shape))

    def _factor_in(self, dtype: torch.dtype) -> float:
        if not dtype.is_floating_point:
            raise TypeError(f"PreMulSum Data type must be half, float, bfloat16 or double: {dtype}")
        given_as = torch.float32 if self.misreads_factor(dtype) else dtype
        if isinstance(self._factor, torch.Tensor) and self._factor.dtype != given_as:
            raise RuntimeError(f"expected scalar type {given_as} but found {self._factor.dtype}")
        # NCCL reads as many bytes as one element has.
        return torch.tensor([float(self._factor)], dtype=given_as, device="cpu").view(dtype)[0].item()


def _has_fractions(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@functools.cache
def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=dtype, device="cpu").item()
