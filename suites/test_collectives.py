"""The backend alone, with no FSDP: the collectives that engines use, on values whose sums are exact."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_conformance import (
    FSDPTest,
    all_gather_single,
    allow_time,
    conforms,
    grid,
    needs_devices,
    reduce_scatter_single,
)

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MOVED = (*FLOATS, torch.uint8, torch.int8, torch.int32, torch.int64)
#: Backends choose protocols, algorithms and chunks at powers of two, by the bytes of a part or of the whole.
LARGEST_POWER = 23
#: name -> how to combine the ranks' values, stacked
REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SUM": lambda rows: rows.sum(0),
    "AVG": lambda rows: rows.sum(0) / len(rows),
    "MAX": lambda rows: rows.amax(0),
    "MIN": lambda rows: rows.amin(0),
    "PREMUL_SUM": lambda rows: rows.sum(0) / 4,
}
PERIOD = 251


def tiled(period: Tensor, length: int) -> Tensor:
    return period.repeat(length // PERIOD + 1)[:length].clone()


class CollectiveTest(FSDPTest):
    """Each method issues one collective, and compares its result."""

    def setUp(self) -> None:
        self.context.ready_adapter()  # which may configure the backend

    def rows(self, dtype: torch.dtype) -> Tensor:
        """One period of each rank's values. They are small multiples of the world size."""
        ranks = torch.arange(self.world_size)[:, None]
        return ((torch.arange(PERIOD) * (2 * ranks + 3) + ranks) % 11 * self.world_size).to(
            self.device, dtype
        )

    def check(self, name: str, work: Any, found: Tensor, due: Tensor) -> None:
        if work is not None:
            work.wait()
        if not torch.equal(found, due):
            subject = f"of {found.numel()} x {found.dtype}"
            self.compare.identical(name, {subject: found}, {subject: due})

    def all_gather(
        self, dtype: torch.dtype, size: int, in_place: bool = False, is_async: bool = False
    ) -> None:
        due = torch.cat([tiled(row, size) for row in self.rows(dtype)])
        whole, own = torch.full_like(due, 99), due.view(self.world_size, size)[self.rank].clone()
        own = whole.view(self.world_size, size)[self.rank].copy_(own) if in_place else own
        self.check("all-gather", all_gather_single(whole, own, async_op=is_async), whole, due)

    def broadcast(self, dtype: torch.dtype, size: int, in_place: bool = True, is_async: bool = False) -> None:
        rows, last = self.rows(dtype), self.world_size - 1
        own = tiled(rows[self.rank], size)
        self.check("broadcast", dist.broadcast(own, last, async_op=is_async), own, tiled(rows[last], size))

    def reduce_scatter(
        self, op: str, dtype: torch.dtype, size: int, in_place: bool = False, is_async: bool = False
    ) -> None:
        rows = self.rows(dtype)
        whole, due = (
            tiled(row, size * self.world_size).view(-1, size)
            for row in (rows[self.rank], REDUCTIONS[op](rows).to(dtype))
        )
        own = whole[self.rank] if in_place else torch.full_like(whole[0], 99)
        work = reduce_scatter_single(own, whole.view(-1), self.reduction(op), async_op=is_async)
        self.check(f"reduce-scatter by {op}", work, own, due[self.rank])

    def all_reduce(
        self, op: str, dtype: torch.dtype, size: int, in_place: bool = True, is_async: bool = False
    ) -> None:
        rows = self.rows(dtype)
        own, due = tiled(rows[self.rank], size), tiled(REDUCTIONS[op](rows).to(dtype), size)
        self.check(
            f"all-reduce by {op}", dist.all_reduce(own, self.reduction(op), async_op=is_async), own, due
        )

    def named(self, name: str) -> Callable[..., None]:
        methods = self.all_gather, self.broadcast, self.reduce_scatter, self.all_reduce
        return next(method for method in methods if method.__name__ == name)

    def reduction(self, op: str) -> Any:
        return dist._make_nccl_premul_sum(0.25) if op == "PREMUL_SUM" else getattr(dist.ReduceOp, op)

    def in_every_form(self, collective: Callable[..., None], dtypes: tuple[torch.dtype, ...]) -> None:
        for dtype, size, in_place, is_async in product(dtypes, (1, 1021), (False, True), (False, True)):
            collective(dtype, size, in_place, is_async)

    def at_every_size(self, collective: Callable[..., None]) -> None:
        """Just below, at, and between the powers of two. Beyond 1 MiB, the two dtypes take turns."""
        for power in range(4, LARGEST_POWER + 1):
            dtypes = (torch.float32, torch.bfloat16)
            for dtype in dtypes if power <= 20 else [dtypes[power % 2]]:
                size = 2**power // dtype.itemsize // 2
                for each in (size - 1, size, size + size // 2 + 1) if power <= 20 else (size,):
                    collective(dtype, each)


class TestCollectives(CollectiveTest):
    @grid(name=("all_gather", "broadcast"), world_size=(1, 3))
    @conforms("collectives.copies")
    def test_forms(self, name: str) -> None:
        self.in_every_form(self.named(name), MOVED)

    @grid(name=("all_gather", "broadcast"), world_size=(2, 4))
    @conforms("collectives.copies")
    @allow_time(2)
    def test_sizes(self, name: str) -> None:
        self.at_every_size(self.named(name))


@needs_devices(1)
class TestReductions(CollectiveTest):
    @grid(name=("reduce_scatter", "all_reduce"), world_size=(1, 3))
    @conforms("collectives.reductions")
    def test_forms(self, name: str) -> None:
        for op in ("SUM", "AVG", "MAX", "MIN"):
            integers = () if op == "AVG" else (torch.int32, torch.int64)
            self.in_every_form(partial(self.named(name), op), (*FLOATS, *integers))

    @grid(
        [{"op": "SUM", "world_size": 2}, {"op": "AVG", "world_size": 2}, {"op": "AVG", "world_size": 4}],
        name=("reduce_scatter", "all_reduce"),
    )
    @conforms("collectives.reductions")
    @allow_time(2)
    def test_sizes(self, name: str, op: str) -> None:
        self.at_every_size(partial(self.named(name), op))

    @grid(name=("reduce_scatter", "all_reduce"))
    @conforms("collectives.scaled-sum")
    def test_scaled_sum(self, name: str) -> None:
        self.in_every_form(partial(self.named(name), "PREMUL_SUM"), FLOATS)
