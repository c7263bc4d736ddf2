"""Says what a wrong tensor looks like, which often tells an engine's author where to search."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fsdp_conformance.oracle.tolerance import rms

#: Words for a way to be wrong, each with the tensor that it would give.
Suspects = Iterable[tuple[str, Tensor]]
#: A look must explain all but this part of the error.
_UNEXPLAINED = 0.02
#: Chance could give so few elements any look.
_FEWEST_ELEMENTS = 3


def look_of(got: Tensor, wanted: Tensor, tolerance: float, ranks: int, suspects: Suspects = ()) -> str:
    """For float64 tensors of one shape. Empty if the error looks like nothing known."""
    if not got.isfinite().all():
        return f"NaN or infinite{_where(~got.isfinite(), ranks)}"
    if not got.any():
        return "all zeros"
    slack = max(tolerance, _UNEXPLAINED * rms(got - wanted))
    for words, tensor in (*suspects, *_multiples(got, wanted, ranks)):
        if tensor.shape == got.shape and rms(got - tensor) <= slack:
            return words
    if got.numel() < _FEWEST_ELEMENTS:
        return ""
    if rms(got.flatten().sort().values - wanted.flatten().sort().values) <= min(slack, 1e-4 * rms(wanted)):
        return "the right values in another order"
    is_wrong = (got - wanted).abs() > 4 * tolerance
    if where := _where(is_wrong, ranks):
        return f"{'wrong' if got[is_wrong].any() else 'zero'}{where}"
    return _rounding(got, wanted, tolerance)


def _multiples(got: Tensor, wanted: Tensor, ranks: int) -> Iterator[tuple[str, Tensor]]:
    if ranks > 1:
        yield "too large by a factor of the world size", wanted * ranks
        yield "too small by a factor of the world size", wanted / ranks
    if got.numel() >= _FEWEST_ELEMENTS and wanted.any():
        factor = float((got * wanted).sum() / wanted.square().sum())
        digits = 4 if abs(factor - 1) > 1e-3 else 8
        yield f"{factor:.{digits}g} times the right value", wanted * factor


def _where(is_wrong: Tensor, ranks: int) -> str:
    """Empty unless the wrong elements are one stretch, and the others are right."""
    places, size = is_wrong.flatten().nonzero().flatten().tolist(), is_wrong.numel()
    if not 0 < len(places) < size or places[-1] - places[0] >= len(places):
        return ""
    start, stop = places[0], places[-1] + 1
    for row in (size // len(is_wrong), 1):  # sharded by rows, or flattened
        shard = math.ceil(size / row / ranks) * row
        if start % shard == 0 and stop == min(start + shard, size):
            return " only in one rank's shard"
    if stop == size:
        return " only at its end, where shards are padded"
    return " only in one stretch of its elements"


def _rounding(got: Tensor, wanted: Tensor, tolerance: float) -> str:
    error = rms(got - wanted)
    for dtype in (torch.float16, torch.bfloat16):
        rounding = rms(wanted.to(dtype).double() - wanted)
        if tolerance < rounding / 4 < error < 3 * rounding:
            return f"about as far off as rounding to {str(dtype).removeprefix('torch.')} would make it"
    return ""
