"""How far a result may lie from the float64 oracle. The only place where tolerances are set.

Per tensor, as root mean squares:

    error <= k * (plain PyTorch's error at the same precision) + floor * eps * (the tensor's size)
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

#: (k, floor). float32 has room to spare: a 0.1% fault is 8,000 eps. In bfloat16 a 5% fault is 6 eps.
_FULL_PRECISION = (8.0, 64.0)
_HALF_PRECISION = (2.0, 1.0)
#: A tensor that cancels to nearly zero keeps the noise of its terms, which are about as large as
#: the other tensors in its set. It is held to this part of their size.
_CANCELLATION = 0.25
#: Where the noise allows an error of this part of a set's size, even a gross fault could pass.
_BLIND = 0.3


@dataclass(frozen=True)
class Deviation:
    name: str
    error: float
    tolerance: float
    size: float
    #: The part of `tolerance` that comes from plain PyTorch's own error.
    for_noise: float = 0.0

    @property
    def margin(self) -> float:
        if math.isnan(self.error):
            return math.inf
        return self.error / self.tolerance if self.tolerance else (math.inf if self.error else 0.0)


def rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / math.sqrt(tensor.numel()) if tensor.numel() else 0.0


def deviations(
    actual: Mapping[str, Tensor],
    plain: Mapping[str, Tensor],
    exact: Mapping[str, Tensor],
    dtype: torch.dtype,
    storage_noise: Mapping[str, float] | None = None,
    peers: Sequence[tuple[Tensor, Tensor]] = (),
) -> Iterator[Deviation]:
    """Judge a set of float64 tensors of one kind. `dtype` is the coarsest that went into them.

    `peers` are pairs of plain and exact tensors. If given, they are the set whose relative error counts.
    """
    eps = torch.finfo(dtype).eps
    k, floor = _HALF_PRECISION if dtype.itemsize <= 2 else _FULL_PRECISION
    sizes = {name: rms(tensor) for name, tensor in exact.items()}
    noise = {name: rms(plain[name] - tensor) for name, tensor in exact.items()}
    typical_size = math.hypot(*sizes.values()) / math.sqrt(len(sizes) or 1)
    # A tensor of a few elements can be exact by luck, so the whole set's relative error counts too.
    sample = [(rms(low - high), rms(high)) for low, high in peers] or [(noise[n], sizes[n]) for n in exact]
    typical_noise = math.hypot(*(n for n, _ in sample)) / (math.hypot(*(size for _, size in sample)) or 1)
    for name, tensor in exact.items():
        size = max(sizes[name], _CANCELLATION * typical_size)
        for_noise = k * max(noise[name], typical_noise * size)
        tolerance = for_noise + floor * eps * size + (storage_noise or {}).get(name, 0.0)
        yield Deviation(name, rms(actual[name] - tensor), tolerance, sizes[name], for_noise)


def blindness(found: Sequence[Deviation]) -> float | None:
    """The tolerance of a set as a part of its size, if that is too wide to judge by."""
    size = math.hypot(*(deviation.size for deviation in found))
    share = math.hypot(*(deviation.for_noise for deviation in found)) / size if size else 0.0
    return share if share > _BLIND else None
