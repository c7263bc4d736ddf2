"""One reduce-scatter for the gradients of a unit: the mirror image of `gather.py`.

After the parameters' bands the grid has one more column for each parameter, which is 1 where this
rank has a gradient. Its sum tells a parameter that only other ranks used, whose gradient is averaged
with zeros, from one that no rank used, whose gradient stays `None`.
"""

import functools
import math
from collections.abc import Iterable, Sequence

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
    """

    def __init__(
        self,
        shards: Sequence[ShardedParameter],
        grads: Sequence[torch.Tensor | None],
        dtype: torch.dtype,
        config: UnitConfig,
    ) -> None:
        self._shards = shards
        self._config = config
        self._used = [grad is not None for grad in grads]
        self._widths = [*(shard.layout.padded_numel for shard in shards), len(shards)]
        self._offloaded = shards[0].param.device != config.device
        self._grid = self._pack(grads, dtype)

    def _pack(self, grads: Sequence[torch.Tensor | None], dtype: torch.dtype) -> torch.Tensor:
        topology = self._config.topology
        grid = torch.empty(topology.shard_size, sum(self._widths), dtype=dtype, device=topology.device)
        *bands, flags = grid.split_with_sizes(self._widths, dim=1)
        flags.fill_(1)
        for index, (shard, grad, band) in enumerate(zip(self._shards, grads, bands, strict=True)):
            if grad is None:
                band.zero_()
                flags[:, index].zero_()
            else:
                band.copy_(shard.layout.as_grid(grad))
        return grid

    def start(self, stream: SideStream) -> None:
        self._stream = stream
        dtype = widest(shard.param.dtype for shard in self._shards)
        self._mean = self._result = self._grid.new_empty(self._grid.shape[1], dtype=dtype)
        stream.wait_for_compute()
        with stream.current():
            _average(self._mean, self._grid, self._config.topology)
            if self._config.gradient_divisor is not None:
                self._mean.mul_(self._config.topology.size / self._config.gradient_divisor)
            if self._offloaded:
                self._result = torch.empty(self._mean.shape, dtype=dtype, pin_memory=self._config.pins_memory)
                self._result.copy_(self._mean, non_blocking=self._config.pins_memory)

    def wait(self) -> None:
        if self._offloaded:
            self._stream.block_host()  # It is the host that reads an offloaded gradient.
        else:
            self._stream.block_compute()

    def deliver(self) -> list[ShardedParameter]:
        """Add the averages to the shards' gradients, and return the shards that got one."""
        *bands, flags = self._result.split_with_sizes(self._widths)
        # Reading the flags stalls the host, so do it only if this rank cannot answer by itself.
        used = self._used if all(self._used) else flags.tolist()
        delivered = []
        for shard, band, is_used in zip(self._shards, bands, used, strict=True):
            if is_used:
                shape = shard.layout.shard_shape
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
