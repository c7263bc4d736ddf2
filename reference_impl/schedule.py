"""The communication in flight for one model: at most one prefetch and one reduction."""

import torch

from .gather import Gather
from .order import confirm_order
from .reduce import Reduction
from .shard import ShardedParameter
from .streams import SideStream
from .unit import Unit


class Schedule:
    def __init__(self, units: list[Unit], device: torch.device) -> None:
        self.units = units
        self.phase = "forward"
        self._gather_stream = SideStream(device)
        self._reduce_stream = SideStream(device)
        self._order_stream = SideStream(device)
        self._prefetched: tuple[Unit, Gather] | None = None
        self._reduction: Reduction | None = None
        self._delivered: dict[ShardedParameter, None] = {}  # An ordered set.

    def confirm(self, unit: Unit, action: str) -> None:
        if unit.config.check_order:
            subject = f"unit {unit.name!r}" if unit.name else "the root unit"
            confirm_order(f"{action} {subject} in {self.phase}", unit.config.topology, self._order_stream)

    def gather(self, unit: Unit) -> None:
        """Fill the full parameters of `unit`, from the prefetch if that guessed right."""
        if self._prefetched is not None and self._prefetched[0] is unit:
            gather, self._prefetched = self._prefetched[1], None
        else:
            gather = self._start_gather(unit)
        unit.finish_gather(gather)

    def prefetch(self, unit: Unit | None) -> None:
        """Start gathering the unit that will probably run next."""
        if unit is None or unit.is_current or (self._prefetched is not None and self._prefetched[0] is unit):
            return
        self._drop_prefetch()
        self._prefetched = (unit, self._start_gather(unit))

    def _start_gather(self, unit: Unit) -> Gather:
        self.confirm(unit, "gather")
        return unit.start_gather(self._gather_stream)

    def _drop_prefetch(self) -> None:
        if self._prefetched is not None:
            self._prefetched[1].wait()  # It reads shards that the optimizer is going to write.
            self._prefetched = None

    def finish_gathers(self) -> None:
        """Leave no gather behind: the user may change the shards as soon as a pass has ended."""
        self._drop_prefetch()
        if any(unit.is_offloaded for unit in self.units):
            self._gather_stream.block_host()

    def start_reduction(self, reduction: Reduction) -> None:
        reduction.start(self._reduce_stream)
        self._reduction = reduction

    def _await_reduction(self) -> Reduction | None:
        reduction, self._reduction = self._reduction, None
        if reduction is not None:
            reduction.wait()
        return reduction

    @torch.no_grad()
    def finish_reduction(self) -> None:
        if (reduction := self._await_reduction()) is not None:
            self._delivered.update(dict.fromkeys(reduction.deliver()))

    def run_gradient_hooks(self) -> None:
        """Call the users' post-accumulate hooks: once a backward, however often a parameter was reduced."""
        delivered, self._delivered = self._delivered, {}
        for shard in delivered:
            for hook in list((shard.param._post_accumulate_grad_hooks or {}).values()):
                hook(shard.param)

    def abandon(self) -> None:
        """Drop what an interrupted backward left in flight."""
        self.finish_gathers()
        self._await_reduction()
        self._delivered.clear()
