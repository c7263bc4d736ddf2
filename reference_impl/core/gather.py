"""One all-gather for many shards.

The collective moves a grid with a row for each rank. A row holds that rank's shards side by side,
so each parameter is a band of columns, which is then copied out into memory of its own.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch

from .layout import Layout
from .streams import SideStream
from .topology import Topology

_WIRE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)  # Every backend moves these.


class Band(NamedTuple):
    """This rank's contribution to one gathered tensor. It travels in `dtype`, padded to `numel`."""

    data: torch.Tensor
    numel: int
    dtype: torch.dtype
    topology: Topology


class Gather:
    """Starts on construction and runs on `stream`. End it with `copy_out`, or `wait` to abandon it."""

    def __init__(self, bands: Sequence[Band], stream: SideStream, packs_on_compute: bool = False) -> None:
        self._packs_on_compute = packs_on_compute
        self._bands = bands  # They must outlive the copy that reads them.
        self._stream = stream
        self._members: dict[Topology, list[int]] = {}
        for index, band in enumerate(bands):
            self._members.setdefault(band.topology, []).append(index)
        # The optimizer may still be writing the shards, and the last `copy_out` may still be reading
        # the memory that the allocator is about to hand out again.
        stream.wait_for_compute()
        with nullcontext() if packs_on_compute else stream.current():
            self._grids = [
                self._exchange([bands[index] for index in members], topology)
                for topology, members in self._members.items()
            ]
        self._done = stream.mark()

    def _exchange(self, bands: list[Band], topology: Topology) -> tuple[torch.Tensor, list[int]]:
        dtypes = [band.dtype for band in bands]
        as_bytes = len(set(dtypes)) > 1 or dtypes[0] not in _WIRE_DTYPES  # One collective has one dtype.
        widths = [band.numel * (band.dtype.itemsize if as_bytes else 1) for band in bands]
        wire_dtype = torch.uint8 if as_bytes else dtypes[0]
        grid = topology.buffer(topology.gather_comm, (topology.shard_size, sum(widths)), wire_dtype)
        for columns, band in zip(grid[topology.shard_rank].split_with_sizes(widths), bands, strict=True):
            if band.data.numel() == 0:
                continue
            flat = band.data.detach().reshape(-1)
            if as_bytes:
                flat = flat.to(band.dtype).view(torch.uint8)
            if flat.numel() < columns.numel():
                columns = columns[: flat.numel()]
            columns.copy_(flat, non_blocking=self._stream.is_real)
        with self._stream.after_compute() if self._packs_on_compute else nullcontext():
            topology.all_gather(grid)
        return grid, widths

    def wait(self) -> None:
        self._stream.block_compute(self._done)

    def copy_out(self, targets: Sequence[torch.Tensor]) -> None:
        """Fill one tensor for each band. The first index of each is the rank."""
        self.wait()
        for (grid, widths), members in zip(self._grids, self._members.values(), strict=True):
            for index, columns in zip(members, grid.split_with_sizes(widths, dim=1), strict=True):
                target = (
                    targets[index] if targets[index].dtype == grid.dtype else targets[index].view(grid.dtype)
                )
                target.copy_(columns if target.dim() == 2 else columns.view(target.shape))


def gather_now(shards: Sequence[torch.Tensor], layouts: Sequence[Layout]) -> list[torch.Tensor]:
    """The local tensors behind `shards`, in their own dtypes and on the current stream."""
    pairs = zip(shards, layouts, strict=True)
    bands = [
        Band(layout.pad(shard), layout.padded_numel, shard.dtype, layout.topology) for shard, layout in pairs
    ]
    grids = [empty_grid(band) for band in bands]
    filled = list(zip(grids, layouts, strict=True))
    Gather(bands, SideStream()).copy_out([layout.by_rank(grid) for grid, layout in filled])
    for grid, layout in filled:
        layout.close_gaps(grid)
    return [layout.from_grid(grid) for grid, layout in filled]


def empty_grid(band: Band) -> torch.Tensor:
    return torch.empty(band.topology.shard_size, band.numel, dtype=band.dtype, device=band.topology.device)
