"""Reads the ranks' collective counts to tell a deadlock from slow work, and to name who diverged."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fsdp_conformance.judging.attempt import RankStatus
from fsdp_conformance.observe.records import Collective
from fsdp_conformance.report.text import name_ranks


def unanswered(rank: int, statuses: Mapping[int, RankStatus]) -> Collective | None:
    """The oldest of this rank's recent collectives that some member has not issued alike."""
    return next(_all_unanswered(rank, statuses), None)


def _all_unanswered(rank: int, statuses: Mapping[int, RankStatus]) -> Iterator[Collective]:
    for own in statuses[rank].recent:
        if own.kind in ("send", "recv"):
            continue
        for peer in statuses.keys() & own.ranks:
            theirs = _at_same_place(own, statuses[peer])
            missing = statuses[peer].counts.get(own.group, 0) <= own.index
            if missing or (theirs is not None and theirs.signature != own.signature):
                yield own


def is_stuck(status: RankStatus, statuses: Mapping[int, RankStatus]) -> bool:
    pending = _all_unanswered(status.rank, statuses)
    is_left_alone = bool(status.blocked_in or _not_joining(status, statuses))
    return is_left_alone or any(status.is_waiting or not each.is_async for each in pending)


def _not_joining(status: RankStatus, statuses: Mapping[int, RankStatus]) -> list[int]:
    """The members of the group that this rank is making which are doing something else."""
    members = statuses.keys() & (status.joining.ranks if status.joining else ())
    return sorted(peer for peer in members if statuses[peer].joining != status.joining)


def is_deadlocked(statuses: Mapping[int, RankStatus]) -> bool:
    """Whether every unfinished rank waits for something that another has not issued."""
    waiting = [status for status in statuses.values() if not status.finished]
    may_be_transfer = {"send", "recv"} <= {status.blocked_in for status in waiting}
    all_wait = all(is_stuck(status, statuses) for status in waiting)
    return bool(waiting) and all_wait and not may_be_transfer


def are_in_step(statuses: Mapping[int, RankStatus]) -> bool:
    """Whether finished ranks left no collective for the next case to trip over."""
    return not any(unanswered(rank, statuses) for rank in statuses)


def describe_divergence(statuses: Mapping[int, RankStatus]) -> str:
    """Who did what at the first collective on which the ranks disagree; empty if there is none."""
    found = [c for rank in sorted(statuses) if (c := unanswered(rank, statuses))]
    if not found:
        return ""
    # A rank that has moved on to the harness's own exchange is a symptom, not the cause.
    place = min(found, key=lambda c: (c.kind == "exchange", c.index))
    members = sorted(statuses.keys() & place.ranks)
    issued = {rank: str(each) for rank in members if (each := _at_same_place(place, statuses[rank]))}
    finished = {rank for rank in members if statuses[rank].finished}
    # The smallest camp diverged; between equals, the one that stayed away.
    camps, accounts = split_into_camps(members, issued, finished, lambda c: (len(c), c[0] in issued, -c[0]))
    return f"{name_ranks(camps[0])} diverged: {accounts}"


def describe_unmade_group(statuses: Mapping[int, RankStatus]) -> str:
    """The first process group that only some of its members are making; empty if there is none."""
    for rank, status in sorted(statuses.items()):
        if status.joining and (absent := _not_joining(status, statuses)):
            return (
                f"rank {rank} waits for {name_ranks(absent)} to make a process group of "
                f"{name_ranks(status.joining.ranks)} (all must make the same groups in one order)"
            )
    return ""


def split_into_camps(
    members: Iterable[int],
    issued: Mapping[int, str],
    finished: set[int],
    usualness: Callable[[list[int]], Any],
) -> tuple[list[list[int]], str]:
    """The ranks by what they did at one collective, the least usual first, and that in words."""
    camps: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(members):
        absent = "finished without it" if rank in finished else "never issued it"
        camps[f"issued {issued[rank]}" if rank in issued else absent].append(rank)
    ordered = sorted(camps.items(), key=lambda camp: usualness(camp[1]))
    return [ranks for _, ranks in ordered], "; ".join(
        f"{name_ranks(ranks)} {deed}" for deed, ranks in ordered
    )


def _at_same_place(collective: Collective, status: RankStatus) -> Collective | None:
    place = (collective.group, collective.index)
    return next(
        (c for c in status.recent if (c.group, c.index) == place and c.kind not in ("send", "recv")), None
    )
