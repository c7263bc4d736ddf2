"""The communication in flight for one model: by default at most one prefetch and one reduction."""

from collections import deque
from collections.abc import Hashable

import torch

from .gather import Gather
from .isolation import outside_the_model
from .order import confirm_order
from .reduce import Reduction
from .shard import ShardedParameter
from .streams import Streams
from .unit import Unit


class Schedule:
    def __init__(self, units: list[Unit], device: torch.device) -> None:
        self.units = units
        self.phase = "forward"
        self.streams = Streams(device)
        self.is_last_backward = True
        self.finalizes_manually = False
        self.is_finalized = True  # False from a backward to the wait for its last reductions.
        self.unawaited: object = None  # The handle of a finalization, until its `wait`.
        self._started: dict[Unit, tuple[Gather, object]] = {}  # With the versions of the shards that it read.
        self._guess: Unit | None = None
        self._reductions: deque[tuple[Unit, list[Reduction]]] = deque()
        self._delivered: dict[ShardedParameter, None] = {}  # An ordered set.

    def confirm(self, unit: Unit, action: str) -> None:
        if unit.config.check_order:
            subject = f"unit {unit.name!r}" if unit.name else "the root unit"
            confirm_order(f"{action} {subject} in {self.phase}", unit.config.topology, self.streams.order)

    def acquire(self, unit: Unit, user: Hashable) -> None:
        """Put the full parameters into the modules until `unit.release(user)`."""
        with outside_the_model():
            if not unit.is_current:
                self.start_gather(unit)
                unit.finish_gather(self._started.pop(unit)[0])
            unit.add_user(user)

    def start_gather(self, unit: Unit) -> None:
        """Do nothing if the unit is whole, or on its way."""
        if unit in self._started and self._started[unit][1] != unit.versions():
            self._drop_gather(unit)
        if unit.is_current or unit in self._started:
            return
        with outside_the_model():
            self.confirm(unit, "gather")
            self._started[unit] = (unit.start_gather(self.streams.gather), unit.versions())

    def prefetch(self, unit: Unit | None) -> None:
        """Start gathering the unit that will probably run next, and give up the last such guess."""
        if unit is None or unit.is_current or unit in self._started:
            return
        if self._guess in self._started:
            self._drop_gather(self._guess)
        self._guess = unit
        self.start_gather(unit)

    def _drop_gather(self, unit: Unit) -> None:
        self._started.pop(unit)[0].wait()  # It reads shards that the optimizer is going to write.

    def drop_gathers(self) -> None:
        for unit in list(self._started):
            self._drop_gather(unit)

    def finish_gathers(self) -> None:
        """Leave no gather behind: the user may change the shards as soon as a pass has ended."""
        self.drop_gathers()
        self.streams.gather.catch_up()  # A head start must not overtake the reads of this pass's buffers.
        self.protect_host_shards()

    def protect_host_shards(self) -> None:
        if any(unit.is_offloaded for unit in self.units):
            self.streams.gather.block_host()

    @torch.no_grad()
    def collect_gradients(self, unit: Unit) -> None:
        """Take the gradients off the full parameters, and reduce them or keep them for a later sync."""
        members = unit.owe_gradients()
        if not members:
            return
        if not unit.syncs_gradients:
            unit.keep_gradients()
            return
        self.confirm(unit, f"reduce the gradients {members} of")
        self._make_room(unit)
        reductions = unit.pack_gradients()
        for reduction in reductions:
            reduction.start(self.streams.reduce)
        self._reductions.append((unit, reductions))

    def _make_room(self, unit: Unit) -> None:
        """A few at a time, or memory would grow with depth. A unit's next may need the sum of its last."""
        limit = max(each.config.reductions_in_flight for each in self.units)
        while len(self._reductions) >= limit or any(other is unit for other, _ in self._reductions):
            self._finish_oldest_reduction()

    def _await_reduction(self) -> list[Reduction]:
        _, reductions = self._reductions.popleft()
        for reduction in reductions:
            reduction.wait()
        return reductions

    @torch.no_grad()
    def _finish_oldest_reduction(self) -> None:
        for reduction in self._await_reduction():
            self._delivered.update(dict.fromkeys(reduction.deliver()))

    def finish_reductions(self) -> None:
        self.is_finalized = True
        while self._reductions:
            self._finish_oldest_reduction()

    def run_gradient_hooks(self) -> None:
        """Call the users' post-accumulate hooks: once a backward, however often a parameter was reduced."""
        delivered, self._delivered = self._delivered, {}
        for shard in delivered:
            for hook in list((shard.param._post_accumulate_grad_hooks or {}).values()):
                hook(shard.param)

    def abandon(self) -> None:
        """Drop what an interrupted backward left in flight."""
        self.finish_gathers()
        while self._reductions:
            self._await_reduction()
        self._delivered.clear()
        self.is_finalized, self.unawaited = True, None
