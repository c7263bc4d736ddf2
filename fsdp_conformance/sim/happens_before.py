"""Finds the races in a trace of the device, with a vector clock for each lane (a stream, or the host).

The allocator is taken to be the worst that CUDA's could be: any block that was freed into a stream's pool
may back any later allocation on that stream.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fsdp_conformance.sim.names import HOST_LANE, describe_lane, device_of
from fsdp_conformance.sim.races import Operation, Race, RaceKind, RaceReport
from fsdp_conformance.sim.regions import Region, overlap

Clock = dict[int, int]
"""For each lane, how many of its launches are known to have ended."""


class _Access(NamedTuple):
    lane: int
    tick: int
    writes: bool
    region: Region
    op: str
    site: int

    def ended_by(self, clock: Clock) -> bool:
        return clock.get(self.lane, 0) >= self.tick


@dataclass
class _Block:
    history: dict[int, dict[tuple[bool, Region], _Access]] = field(default_factory=dict)
    """By lane, the latest access of each kind to each region, oldest first."""
    inherited: Sequence[_Access] = ()
    """The last uses of the freed blocks whose memory this one may have been given."""


def find_races(
    trace: Iterable[list[Any]], sources: Mapping[int, str], moments: Mapping[int, int] | None = None
) -> RaceReport:
    """Check the entries that csrc writes. What ran before the trace began is taken to have ended."""
    checker = _Checker(sources, moments or {})
    for entry, *fields in trace:
        getattr(checker, entry)(*fields)
    return checker.report()


def _merge(clock: Clock, other: Clock) -> None:
    for lane, tick in other.items():
        if clock.get(lane, 0) < tick:
            clock[lane] = tick


class _Checker:
    """Each public method but `report` takes one kind of trace entry."""

    def __init__(self, sources: Mapping[int, str], moments: Mapping[int, int]) -> None:
        self._sources, self._moments = sources, moments
        self._clocks: dict[int, Clock] = defaultdict(dict)
        self._events: dict[int, Clock] = {}
        self._blocks: dict[int, _Block] = defaultdict(_Block)
        self._pools: dict[int, dict[int, _Access]] = defaultdict(dict)
        self._races: dict[tuple[RaceKind, int, int], Race] = {}
        self._accesses = 0

    def report(self) -> RaceReport:
        streams = [lane for lane, clock in self._clocks.items() if lane != HOST_LANE and lane in clock]
        return RaceReport(list(self._races.values()), self._accesses, len(streams))

    def record(self, event: int, lane: int) -> None:
        self._events[event] = dict(self._clock_of_next_launch(lane))

    def wait(self, event: int, lane: int) -> None:
        _merge(self._clocks[lane], self._events.get(event, {}))

    def synchronize(self, device: int) -> None:
        host = self._clocks[HOST_LANE]
        for lane, clock in self._clocks.items():
            if lane != HOST_LANE and device_of(lane) == device:
                _merge(host, clock)

    def allocate(self, block: int, home: int) -> None:
        self._blocks[block].inherited = tuple(self._pools[home].values())

    def free(self, block: int, home: int, recorded_on: list[int]) -> None:
        freed = self._blocks.pop(block, None)
        # CUDA's pinned allocator holds a block back until every copy that used it has ended.
        if freed is None or home == HOST_LANE:
            return
        pool = self._pools[home]
        for lane, accesses in freed.history.items():
            last = next(reversed(accesses.values()))
            # record_stream holds a block back until that stream has done all it was given before the free.
            held_back = any(last.ended_by(self._clocks[stream]) for stream in recorded_on)
            if not held_back and (lane not in pool or pool[lane].tick < last.tick):
                pool[lane] = last

    def launch(self, op: str, lane: int, site: int, accesses: list[list[Any]]) -> None:
        clock = self._clock_of_next_launch(lane)
        tick = clock[lane] = clock.get(lane, 0) + 1
        self._accesses += len(accesses)
        for block_id, writes, region in accesses:
            access = _Access(lane, tick, bool(writes), tuple(region), op, site)
            block = self._blocks[block_id]
            self._check(access, block, clock)
            history = block.history.setdefault(lane, {})
            history.pop((access.writes, access.region), None)
            history[access.writes, access.region] = access

    def _clock_of_next_launch(self, lane: int) -> Clock:
        """Whatever the host knows to have ended has ended before anything that it launches."""
        clock = self._clocks[lane]
        if lane != HOST_LANE:
            _merge(clock, self._clocks[HOST_LANE])
        return clock

    def _check(self, access: _Access, block: _Block, clock: Clock) -> None:
        kind = RaceKind.HOST_ACCESS if access.lane == HOST_LANE else RaceKind.MISSING_WAIT
        for history in block.history.values():
            for earlier in reversed(history.values()):
                if earlier.ended_by(clock):
                    break
                if (earlier.writes or access.writes) and overlap(earlier.region, access.region):
                    self._add(kind, earlier, access)
        if access.writes:
            for earlier in block.inherited:
                if not earlier.ended_by(clock):
                    self._add(RaceKind.REUSE, earlier, access)

    def _add(self, kind: RaceKind, first: _Access, second: _Access) -> None:
        # Every later allocation may reuse a freed block; the first that does stands for them all.
        key = (kind, first.site, -1 if kind is RaceKind.REUSE else second.site)
        if key not in self._races:
            moment = self._moments.get(second.site, 0)
            self._races[key] = Race(kind, self._describe(first), self._describe(second), moment)

    def _describe(self, access: _Access) -> Operation:
        return Operation(access.op, describe_lane(access.lane), self._sources[access.site], access.writes)
