"""The numeric policies that the implementation and the oracle both follow."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    """Compute in `param` while the master weights keep the model's dtype. `None` changes nothing."""

    #: The dtype of the unsharded parameters in forward and backward.
    param: torch.dtype | None = None
    #: The dtype in which gradients are reduced and summed; `None` means `param`.
    reduce: torch.dtype | None = None
    #: The dtype of floating-point buffers.
    buffer: torch.dtype | None = None
    #: The dtype of the model's floating-point outputs.
    output: torch.dtype | None = None


@dataclass(frozen=True)
class Clip:
    """Clip by the norm of all gradients together before each step, like `clip_grad_norm_`.

    Args:
        max_norm: Gradients with a larger norm are scaled down to this one.
        norm_type: The order of the norm. It may be infinity.
        error_if_nonfinite: Raise on every rank if the norm is NaN or infinite.
    """

    max_norm: float
    norm_type: float = 2.0
    error_if_nonfinite: bool = False
