"""The kernels of `SyncBatchNorm`. Statistics are per channel, in float32 or wider, as on CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _spread(per_channel: Tensor, input: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (input.dim() - 2))


def stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(input), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.to(means.dtype).view(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    # A rank with an empty batch sends zeros, whose inverse must not reach the sum.
    variances = torch.where(counts > 0, invstds.pow(-2) - eps, 0.0)
    squares = ((variances + (means - mean).square()) * counts).sum(0)
    for running, value in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * value)
    return mean, (squares / total + eps).rsqrt()


def normalize(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    output = (input - _spread(mean, input)) * _spread(scale, input)
    return (output if bias is None else output + _spread(bias, input)).to(input.dtype)


def backward_reduce(
    grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dims = _all_but_channels(input)
    grad_sum = _widened(grad).sum(dims)
    centered_sum = (grad * (input - _spread(mean, input))).sum(dims)
    dtype = mean.dtype if weight is None else weight.dtype
    return grad_sum, centered_sum, (centered_sum * invstd).to(dtype), grad_sum.to(dtype, copy=True)


def backward_input(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    centered_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    projection = (input - _spread(mean, input)) * _spread(invstd.square() * centered_sum / total, input)
    scale = invstd if weight is None else invstd * weight
    return ((grad - _spread(grad_sum / total, input) - projection) * _spread(scale, input)).to(input.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": stats,
    "batch_norm_gather_stats_with_counts": gather_stats_with_counts,
    "batch_norm_elemt": normalize,
    "batch_norm_backward_reduce": backward_reduce,
    "batch_norm_backward_elemt": backward_input,
}
