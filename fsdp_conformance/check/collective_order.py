"""Compares the collectives that the ranks issue, as they issue them."""

from collections import defaultdict

from fsdp_conformance.check.records import Blame, Finding, Issued
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.judging.diagnosis import split_into_camps

_REMEDY = (
    "Every rank must make this call. `full_tensor()`, `state_dict()`, clipping, a distributed save and "
    "a sharded model's forward are all collectives: call them on every rank, and print or save on one."
)
_ENGINE_REMEDY = (
    "The ranks must run the same sharded modules, forward and backward, equally often. Look for a "
    "branch, a skipped batch or a loader's length that depends on the rank or on its data."
)


class CollectiveOrder:
    def __init__(self) -> None:
        #: By group and position, until every member has issued it alike.
        self._open: dict[tuple[str, int], dict[int, Issued]] = defaultdict(dict)
        self._lines: dict[int, set[str]] = defaultdict(set)
        #: The engine's first collectives that fitted each other, but came from different lines.
        self._parting: dict[int, Issued] = {}
        self.matched = 0

    def add(self, rank: int, issued: Issued) -> Finding | None:
        """A finding, once all members have issued something at one position, and not the same."""
        collective = issued.collective
        if collective.kind in ("send", "recv") or not collective.ranks:
            return None
        place = (collective.group, collective.index)
        by_rank = self._open[place]
        by_rank[rank] = issued
        self._lines[rank].add(issued.line)
        if len(by_rank) < len(collective.ranks):
            return None
        del self._open[place]
        if len({each.collective.signature for each in by_rank.values()}) > 1:
            return self._finding(self._parting or by_rank, set())
        self.matched += 1
        if not self._parting and issued.by_engine and len({each.line for each in by_rank.values()}) > 1:
            self._parting = by_rank
        return None

    def waiting_ranks(self) -> set[int]:
        return {rank for by_rank in self._open.values() for rank in by_rank}

    def oldest_open(self, finished: set[int]) -> Finding | None:
        return next((self._finding(self._parting or each, finished) for each in self._open.values()), None)

    def _finding(self, by_rank: dict[int, Issued], finished: set[int]) -> Finding:
        common_lines = set.intersection(*self._lines.values())

        def usualness(ranks: list[int]) -> tuple[int, ...]:
            """A rank that stayed away has no line to show, so it comes last."""
            issued = by_rank.get(ranks[0])
            return (0, len(ranks), issued.line in common_lines, issued.by_engine) if issued else (1,)

        members = next(iter(by_rank.values())).collective.ranks
        deeds = {rank: _describe(issued) for rank, issued in by_rank.items()}
        (odd_ranks, *_), accounts = split_into_camps(members, deeds, finished, usualness)
        odd = by_rank[odd_ranks[0]]
        remedy = _ENGINE_REMEDY if odd.by_engine else _REMEDY
        what = f"The ranks do not issue the same collectives: {accounts}."
        return Finding(Rule.COLLECTIVES, Blame.SCRIPT, what, remedy, odd.step, tuple(odd_ranks), odd.line)


def _describe(issued: Issued) -> str:
    kind, nbytes = issued.collective.signature
    size = f" of {nbytes:,} bytes" if nbytes else ""
    return f"{'FSDP ' if issued.by_engine else ''}{kind}{size} at {issued.line}"
