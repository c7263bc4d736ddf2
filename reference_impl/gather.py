"""One all-gather for many shards.

The collective moves a grid with a row for each rank. A row holds that rank's shards side by side,
so each parameter is a band of columns, which is then copied out into memory of its own.
"""

from collections.abc import Sequence

import torch

from .layout import Layout
from .streams import SideStream


class Gather:
    """Starts on construction and runs on `stream`. End it with `copy_out`, or `wait` to abandon it."""

    def __init__(
        self,
        shards: Sequence[torch.Tensor],
        layouts: Sequence[Layout],
        dtypes: Sequence[torch.dtype],
        stream: SideStream,
    ) -> None:
        topology = layouts[0].topology
        self._stream = stream
        self._as_bytes = len(set(dtypes)) > 1  # One collective has one dtype.
        self._widths = [
            layout.padded_numel * (dtype.itemsize if self._as_bytes else 1)
            for layout, dtype in zip(layouts, dtypes, strict=True)
        ]
        # The optimizer may still be writing the shards, and the last `copy_out` may still be reading
        # the memory that the allocator is about to hand out again.
        stream.wait_for_compute()
        with stream.current():
            shape = (topology.shard_size, sum(self._widths))
            wire_dtype = torch.uint8 if self._as_bytes else dtypes[0]
            self._grid = torch.empty(shape, dtype=wire_dtype, device=topology.device)
            self._copy_in(self._grid[topology.shard_rank], shards, dtypes)
            topology.all_gather(self._grid)

    def _copy_in(
        self, row: torch.Tensor, shards: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype]
    ) -> None:
        for band, shard, dtype in zip(row.split_with_sizes(self._widths), shards, dtypes, strict=True):
            if shard.numel() == 0:
                continue
            flat = shard.detach().reshape(-1)
            if self._as_bytes:
                flat = flat.to(dtype).view(torch.uint8)
            if flat.numel() < band.numel():
                band = band[: flat.numel()]
            band.copy_(flat, non_blocking=self._stream.is_real)

    def wait(self) -> None:
        self._stream.block_compute()

    def copy_out(self, grids: Sequence[torch.Tensor]) -> None:
        """Fill one (ranks, padded shard) tensor for each parameter."""
        self.wait()
        for grid, band in zip(grids, self._grid.split_with_sizes(self._widths, dim=1), strict=True):
            (grid.view(torch.uint8) if self._as_bytes else grid).copy_(band)


def gather_now(shards: Sequence[torch.Tensor], layouts: Sequence[Layout]) -> list[torch.Tensor]:
    """The local tensors behind `shards`, in their own dtypes and on the current stream."""
    if not shards:
        return []
    topology = layouts[0].topology
    grids = [
        torch.empty(topology.shard_size, layout.padded_numel, dtype=shard.dtype, device=topology.device)
        for shard, layout in zip(shards, layouts, strict=True)
    ]
    Gather(shards, layouts, [shard.dtype for shard in shards], SideStream()).copy_out(grids)
    return [layout.from_grid(grid) for grid, layout in zip(grids, layouts, strict=True)]
