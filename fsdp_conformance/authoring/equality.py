"""`assertEqual` as tests for PyTorch's bases expect it: tensors and containers, within a tolerance."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def holds_tensors(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(holds_tensors, value.values()))
    if isinstance(value, (list, tuple)):
        return any(map(holds_tensors, value))
    return isinstance(value, Tensor)


def assert_close(
    first: Any, second: Any, path: str = "", *, exact_dtype: bool, exact_device: bool, **tolerance: Any
) -> None:
    """Without `atol` and `rtol`, each dtype has PyTorch's default."""
    pairs: list[tuple[Any, Any, Any]] | None = None
    if isinstance(first, Mapping) and isinstance(second, Mapping) and first.keys() == second.keys():
        pairs = [(key, first[key], second[key]) for key in first]
    elif _is_sequence(first) and _is_sequence(second) and len(first) == len(second):
        pairs = [(index, *pair) for index, pair in enumerate(zip(first, second, strict=True))]
    elif (
        isinstance(first, Tensor)
        or isinstance(second, Tensor)
        or isinstance(first, float)
        or isinstance(second, float)
    ):
        both = isinstance(first, Tensor) and isinstance(second, Tensor)
        torch.testing.assert_close(
            *_as_tensors(first, second, path),
            check_dtype=exact_dtype and both,
            check_device=exact_device and both,
            equal_nan=True,
            msg=lambda text: f"{path and f'At {path}: '}{text}",
            **tolerance,
        )
    elif holds_tensors(first) or holds_tensors(second) or first != second:
        raise AssertionError(f"{path and f'At {path}: '}{first!r} != {second!r}")
    for key, one, other in pairs or ():
        assert_close(
            one, other, f"{path}[{key!r}]", exact_dtype=exact_dtype, exact_device=exact_device, **tolerance
        )


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _as_tensors(first: Any, second: Any, path: str) -> list[Tensor]:
    if isinstance(first, DTensor) and isinstance(second, DTensor) and first.placements == second.placements:
        return [first.to_local(), second.to_local()]  # no collective, so that one rank can compare alone
    dtype = next(
        (value.dtype for value in (first, second) if isinstance(value, Tensor) and value.is_floating_point()),
        torch.float64,
    )
    try:
        return [
            v.full_tensor()
            if isinstance(v, DTensor)
            else v
            if isinstance(v, Tensor)
            else torch.tensor(v, dtype=dtype)
            for v in (first, second)
        ]
    except (TypeError, RuntimeError, ValueError):
        raise AssertionError(f"{path and f'At {path}: '}{first!r} != {second!r}") from None
