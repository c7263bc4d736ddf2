"""Probes of the allocator, and of what collectives accept and compute. Each returns what it saw."""

from collections.abc import Callable
from functools import partial
from math import nan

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


def _scaled(rank: Rank, factor: float, dtype: torch.dtype, factor_dtype: torch.dtype | None = None) -> object:
    given = factor if factor_dtype is None else torch.tensor([factor], dtype=factor_dtype, device=rank.device)
    return _reduced(rank, dist._make_nccl_premul_sum(given), dtype)


def _accepted(rank: Rank, action: Callable[[torch.Tensor], object]) -> str:
    action(torch.ones(2, 2, device=rank.device))
    return "accepted"


def _gather_as(x: torch.Tensor, dtype: torch.dtype) -> None:
    all_gather_single(x.new_empty(x.numel() * dist.get_world_size(), dtype=dtype), x.flatten())


def _pinned_after(*sizes: int) -> bool:
    block = torch.empty(_BYTES, dtype=torch.uint8, pin_memory=True)
    for size in sizes:
        block.untyped_storage().resize_(size)
    return block.is_pinned()


def _lstm_blocks(rank: Rank, dtype: torch.dtype) -> int:
    weights = torch.nn.LSTM(2, 2).to(rank.device, dtype).parameters()
    return len({weight.untyped_storage().data_ptr() for weight in weights})


def _wait_for_a_stream_as_an_event(x: torch.Tensor) -> None:
    streams = torch.get_device_module(x.device)
    streams.current_stream().wait_event(streams.Stream())


_ACTIONS: dict[str, Callable[[torch.Tensor], object]] = {
    "all-gather into another dtype": partial(_gather_as, dtype=torch.int32),
    "all-gather of nothing": lambda x: _gather_as(x[:0], x.dtype),
    "all-reduce of a transposed tensor": lambda x: dist.all_reduce(x.t()),
    "all-reduce of a tensor with gaps": lambda x: dist.all_reduce(x[:, 0]),
    "broadcast of a transposed tensor": lambda x: dist.broadcast(x.t(), 0),
    "wait_event for a stream": _wait_for_a_stream_as_an_event,
    "record_stream of a CPU tensor": lambda x: x.cpu().record_stream(torch.Stream(x.device)),
    "adding a CPU scalar in place": lambda x: x.add_(torch.tensor(1.0)),
    "adding a CPU tensor of one element": lambda x: x + torch.ones(1),
    "adding to a CPU scalar in place": lambda x: torch.tensor(1.0).add_(x.sum()),
    "multiplying a CPU tensor by a device's scalar": lambda x: torch.ones(2) * x.sum(),
    "multiplying a list by a CPU scalar": lambda x: torch._foreach_mul_([x], torch.tensor(2.0)),
    "multiplying a CPU list by a device's scalar": lambda x: torch._foreach_mul_([x.cpu()], x.sum()),
    "stacking with a CPU scalar": lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
    "concatenating with an empty CPU tensor": lambda x: torch.cat([x[0], torch.empty(0)]),
    "indexing a CPU tensor by a device's": lambda x: torch.ones(2)[x.long()],
    "an embedding of CPU indices": lambda x: torch.embedding(x, torch.tensor([0])),
    "a product of integers": lambda x: x.long() @ x.long(),
    "a layer norm in two dtypes": lambda x: torch.layer_norm(x.bfloat16(), (2,), x[0], x[1]),
    "a group norm in two dtypes": lambda x: torch.group_norm(x.bfloat16(), 1, x[0], x[1]),
    "a batch norm in two dtypes": lambda x: torch.nn.BatchNorm1d(2, device=x.device)(x.bfloat16()),
    "an RMS norm in two dtypes": lambda x: torch.rms_norm(x.bfloat16(), (2,), x[0]),
    "a batched product of integers": lambda x: x[None].long() @ x[None].long(),
    "the largest of an empty list member": lambda x: torch._foreach_norm([x[:0]], float("inf")),
    "pinning a device's tensor": lambda x: x.pin_memory(),
}
_FLOATS = ("float32", "float16", "bfloat16")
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
    "average of large bfloat16": partial(
        _reduced, op=dist.ReduceOp.AVG, dtype=torch.bfloat16, value=2.0**127
    ),
    "average of large float32": partial(_reduced, op=dist.ReduceOp.AVG, value=2.0**127),
    "average of tiny float16": partial(_reduced, op=dist.ReduceOp.AVG, dtype=torch.float16, value=2.0**-24),
    "sum of float8": partial(_reduced, op=dist.ReduceOp.SUM, dtype=torch.float8_e4m3fn),
    "maximum with one NaN": lambda rank: _reduced(rank, dist.ReduceOp.MAX, value=nan if rank.index else 1),
    "minimum with one NaN": lambda rank: _reduced(
        rank, dist.ReduceOp.MIN, torch.bfloat16, value=1 if rank.index else nan
    ),
    "scaled sum": partial(_scaled, factor=0.5, dtype=torch.float32),
    "scaled sum of bfloat16": partial(_scaled, factor=0.5, dtype=torch.bfloat16),
    "scaled sum of bfloat16 by a fifth": partial(_scaled, factor=0.2, dtype=torch.bfloat16),
    "scaled sum of float16 by a tiny factor": partial(_scaled, factor=2.0**-26, dtype=torch.float16),
    "scaled sum of bfloat16 by a tensor": partial(
        _scaled, factor=0.5, dtype=torch.bfloat16, factor_dtype=torch.bfloat16
    ),
    "scaled sum of bfloat16 by a float32 tensor": partial(
        _scaled, factor=0.5, dtype=torch.bfloat16, factor_dtype=torch.float32
    ),
    **{f"blocks of an LSTM in {name}": partial(_lstm_blocks, dtype=getattr(torch, name)) for name in _FLOATS},
    "a download is pinned": lambda rank: _block(rank).to("cpu", non_blocking=True).is_pinned(),
    "an empty tensor is pinned": lambda _: torch.empty(0).pin_memory().is_pinned(),
    "a clone is pinned": lambda _: torch.empty(4, pin_memory=True).clone().is_pinned(),
    "a storage that was resized is pinned": lambda _: _pinned_after(0, _BYTES),
    **{name: partial(_accepted, action=action) for name, action in _ACTIONS.items()},
}
