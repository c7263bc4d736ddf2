"""Probes of the allocator, and of what collectives accept and compute. Each returns what it saw."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from fsdp_conformance.devices.collectives import all_gather_single
from fsdp_conformance.trial.rank import Rank

#: A multiple of any allocator's granule, so that rounding does not count as a difference.
_BYTES = 1 << 16


def _block(rank: Rank) -> torch.Tensor:
    return torch.empty(_BYTES, dtype=torch.uint8, device=rank.device)


def _memory(rank: Rank, action: Callable[[Rank], object]) -> str:
    rank.hooks.synchronize()
    before = rank.hooks.memory_allocated()
    rank.hooks.reset_peak_memory()
    _kept = action(rank)
    return f"holds {rank.hooks.memory_allocated() - before}, peak {rank.hooks.peak_memory() - before}"


def _resized(rank: Rank, *sizes: int) -> torch.Tensor:
    block = _block(rank)
    for size in sizes:
        block.untyped_storage().resize_(size)
    return block


def _reduced(rank: Rank, op: object, dtype: torch.dtype = torch.float32, value: float = 3.0) -> object:
    x = torch.full((2,), value).to(dtype).to(rank.device)
    dist.all_reduce(x, op)
    return x.cpu().double().tolist()


def _gathered(rank: Rank, dtype: torch.dtype, surplus: int = 0, strided: bool = False) -> str:
    own = torch.empty(4, dtype=dtype, device=rank.device)[:: 1 + strided]
    whole = torch.empty(len(own) * rank.world_size + surplus, dtype=dtype, device=rank.device)
    all_gather_single(whole, own)
    return "accepted"


_DTYPES = ("bool", "int8", "int16", "uint16", "uint32", "int64", "bfloat16", "float8_e4m3fn", "complex64")
VALUES: dict[str, Callable[[Rank], object]] = {
    "a tensor": partial(_memory, action=_block),
    "a view of a dropped tensor": partial(_memory, action=lambda rank: _block(rank)[:1]),
    "a storage resized to nothing": partial(_memory, action=lambda rank: _resized(rank, 0)),
    "a storage resized to nothing and back": partial(_memory, action=lambda rank: _resized(rank, 0, _BYTES)),
    "a storage that grows": partial(_memory, action=lambda rank: _resized(rank, 2 * _BYTES)),
    "a tensor dropped after record_stream": partial(
        _memory, action=lambda rank: _block(rank).record_stream(torch.Stream(rank.device))
    ),
    "pinned memory": partial(_memory, action=lambda _: torch.empty(_BYTES, pin_memory=True)),
    **{f"all-gather of {name}": partial(_gathered, dtype=getattr(torch, name)) for name in _DTYPES},
    "all-gather into too large a tensor": partial(_gathered, dtype=torch.float32, surplus=1),
    "all-gather of a strided tensor": partial(_gathered, dtype=torch.float32, strided=True),
    "all-reduce of a CPU tensor": lambda _: dist.all_reduce(torch.ones(1)),
    "average": partial(_reduced, op=dist.ReduceOp.AVG),
    "average of integers": partial(_reduced, op=dist.ReduceOp.AVG, dtype=torch.int32),
    "average of booleans": partial(_reduced, op=dist.ReduceOp.AVG, dtype=torch.bool),
    "average of large float16": partial(_reduced, op=dist.ReduceOp.AVG, dtype=torch.float16, value=6e4),
    "sum of booleans": partial(_reduced, op=dist.ReduceOp.SUM, dtype=torch.bool),
    "bitwise and": partial(_reduced, op=dist.ReduceOp.BAND, dtype=torch.int32),
    "scaled sum": lambda rank: _reduced(rank, dist._make_nccl_premul_sum(0.5)),
    "scaled sum of bfloat16": lambda rank: _reduced(rank, dist._make_nccl_premul_sum(0.5), torch.bfloat16),
}
