"""Kernels that PyTorch expects of an accelerator and has no CPU version of, made of simpler operators."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.imports.patching import intercept
from fsdp_conformance.sim import batch_norm_kernels, recurrent_kernels

_library = torch.library.Library("aten", "IMPL")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


def register() -> None:
    kernels = {
        "native_dropout": native_dropout,
        "_efficientzerotensor": zeros,
        **{f"{name}.dtype": _with_output_dtype(getattr(torch, name)) for name in _PRODUCTS},
        **{f"{name}.dtype_out": _with_output_dtype(getattr(torch, name)) for name in _PRODUCTS},
        **batch_norm_kernels.KERNELS,
        **recurrent_kernels.KERNELS,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "PrivateUse1")
    intercept(torch.nn.RNNBase, "flatten_parameters", recurrent_kernels.flatten_weights)


def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU kernel takes no generator, and so would draw from the CPU's."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    kept = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    return (input * kept).mul_(0.0 if p == 1 else 1 / (1 - p)), kept


def _with_output_dtype(multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(*arguments: Any, **options: Any) -> Tensor:
        *operands, dtype = arguments
        return multiply(*(operand.to(dtype) for operand in operands), **options)

    return kernel


def zeros(size: list[int], **options: Any) -> Tensor:
    """The CPU kernel returns a tensor without memory, which cannot become an allocation."""
    return torch.zeros(size, **options)
