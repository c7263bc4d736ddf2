"""One reduce-scatter for the gradients of a unit: the mirror image of `gather.py`.

After the parameters' bands the grid has one more column for each parameter, which is 1 where this
rank has a gradient. Its sum tells a parameter that only other ranks used, whose gradient is averaged
with zeros, from one that no rank used, whose gradient stays `None`.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from .config import UnitConfig
from .shard import ShardedParameter
from .streams import SideStream
from .topology import Topology


def widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, set(dtypes))


class Reduction:
    """Call `start`, later `wait`, and then `deliver`.

    What both streams touch is allocated on the compute stream and kept here until that stream has
    waited, so that the allocator cannot hand it out too early.

    A *partial* reduction stops at the shard group. The next whole one takes its sum to the replicas.
    """

    def __init__(
        self,
        shards: Sequence[ShardedParameter],
        grads: Sequence[torch.Tensor | None],
        dtype: torch.dtype,
        config: UnitConfig,
        topology: Topology,
        *,
        is_partial: bool = False,
    ) -> None:
        self.shards = shards
        self._config = config
        self._is_partial = is_partial
        self._topology = replace(topology, replicate_group=None) if is_partial else topology
        pairs = zip(shards, grads, strict=True)
        self._used = [
            grad is not None or shard.partial_sum is not None or config.zeros_for_unused
            for shard, grad in pairs
        ]
        self._flag_count = 0 if config.zeros_for_unused else len(shards)
        self._widths = [*(shard.layout.padded_numel for shard in shards), self._flag_count]
        self._offloaded = shards[0].param.device != config.device and not is_partial
        self._grid = self._pack(grads, dtype)

    def _pack(self, grads: Sequence[torch.Tensor | None], dtype: torch.dtype) -> torch.Tensor:
        topology = self._topology
        grid = topology.buffer(topology.reduce_comm, (topology.shard_size, sum(self._widths)), dtype)
        *bands, flags = grid.split_with_sizes(self._widths, dim=1)
        flags.fill_(1)
        packed = self._packed_by_the_user(grads, dtype)
        for index, (shard, grad, band) in enumerate(zip(self.shards, grads, bands, strict=True)):
            if grad is None:
                band.zero_()
            else:
                band.copy_(packed[index] if index in packed else shard.layout.as_grid(grad))
            if shard.partial_sum is not None and not shard.layout.is_replicated:
                band[topology.shard_rank].add_(shard.partial_sum)
            elif shard.partial_sum is not None and topology.shard_rank == 0:
                band.add_(shard.partial_sum)  # One rank adds for all, so that all copies round alike.
            shard.partial_sum = None
            if not self._used[index]:
                flags[:, index].zero_()
        return grid

    def _packed_by_the_user(
        self, grads: Sequence[torch.Tensor | None], dtype: torch.dtype
    ) -> dict[int, torch.Tensor]:
        """The bands, by position. The user's function knows of neither flags nor replicated scalars."""
        if (prepare := self._config.prepare_reduce_input) is None:
            return {}
        layouts = [shard.layout for shard in self.shards]
        given = {i: grad for i, grad in enumerate(grads) if grad is not None and not layouts[i].is_replicated}
        if not given:
            return {}
        ranks, widths = self._topology.shard_size, [self._widths[i] for i in given]
        fill = prepare(list(given.values()), shard_dims=[layouts[i].dim for i in given], world_size=ranks)
        fill(flat := torch.empty(ranks * sum(widths), dtype=dtype, device=self._topology.device))
        return dict(zip(given, flat.view(ranks, sum(widths)).split_with_sizes(widths, dim=1), strict=True))

    def start(self, stream: SideStream) -> None:
        self._stream = stream
        config, topology = self._config, self._topology
        dtype = widest(shard.grad_dtype for shard in self.shards)
        if config.after_reduce or config.reduce_hook:
            dtype = self._grid.dtype  # Users' hooks are promised the dtype of the reduction.
        self._mean = self._result = topology.buffer(topology.reduce_comm, self._grid.shape[1:], dtype)
        stream.wait_for_compute()
        with stream.current():
            if config.reduce_hook is not None:
                config.reduce_hook(self._grid, self._mean)
            else:
                _average(self._mean, self._grid, topology)
            if not self._is_partial:
                self._adjust(stream)
            if self._offloaded:
                self._result = torch.empty(self._mean.shape, dtype=dtype, pin_memory=self._config.pins_memory)
                self._result.copy_(self._mean, non_blocking=self._config.pins_memory)
        self._done = stream.mark()

    def _adjust(self, stream: SideStream) -> None:
        config = self._config
        if config.gradient_divisor is not None:
            self._mean.mul_(self._topology.size / config.gradient_divisor)
        if config.after_reduce is not None:
            with stream.detour(config.after_reduce_stream):
                config.after_reduce(self._mean[: self._mean.numel() - self._flag_count])

    def wait(self) -> None:
        if self._offloaded:
            self._stream.block_host()  # It is the host that reads an offloaded gradient.
        else:
            self._stream.block_compute(self._done)

    def deliver(self) -> list[ShardedParameter]:
        """Add the averages to the shards' gradients, and return the shards that got one."""
        *bands, flags = self._result.split_with_sizes(self._widths)
        # Reading the flags stalls the host, so do it only if this rank cannot answer by itself.
        used = self._used if all(self._used) else flags.tolist()
        delivered = []
        for shard, band, is_used in zip(self.shards, bands, used, strict=True):
            if is_used and self._is_partial:
                shard.partial_sum = band * self._topology.size
            elif is_used:
                shape, band = shard.layout.shard_shape, shard.layout.unpad(band)
                shard.add_grad(band[: shape.numel()].view(shape))
                delivered.append(shard)
        return delivered


def _average(mean: torch.Tensor, grid: torch.Tensor, topology: Topology) -> None:
    """Sum in the dtype of `grid`, and divide in the dtype of `mean`, where less is lost."""
    headroom = _headroom(grid, topology) if grid.dtype == torch.float16 else None
    if headroom is not None:
        grid.div_(headroom)
    total = mean if mean.dtype == grid.dtype else torch.empty_like(mean, dtype=grid.dtype)
    topology.reduce_scatter(total, grid)
    if total is not mean:
        mean.copy_(total)
    mean.div_(topology.size if headroom is None else topology.size / headroom)


def _headroom(grid: torch.Tensor, topology: Topology) -> torch.Tensor:
    """The least power of two by which to divide float16 gradients so that their sum cannot overflow.

    Any fixed divisor would either let large gradients overflow or flush small ones to zero.
    """
    largest = torch.linalg.vector_norm(grid, math.inf).float().nan_to_num(0.0, 0.0)
    excess = (largest * (topology.size / torch.finfo(torch.float16).max)).clamp(min=1.0)
    exponent = topology.all_max(excess.log2().ceil().to(torch.int32).reshape(1))
    return exponent.float().exp2().squeeze()
