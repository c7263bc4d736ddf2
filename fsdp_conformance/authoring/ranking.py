"""What each installed case costs, and how likely it is to catch a fault. `benchmarks/ranking.py` measures it.

That decides which cases the default run and `-m smoke` have, their order, and how a run is split.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.programs.covering import cost
from fsdp_conformance.programs.rows import Offer, Rows
from fsdp_conformance.spec.clause import Level
from fsdp_conformance.spec.features import CORE

TABLE = Path(__file__).with_name("ranking.tsv")
#: What `-m smoke` may cost, in the table's seconds.
_SMOKE_SECONDS = 180.0
#: For the simplest program, a scenario in another set-up, and each rank of a case that has not been measured.
_PROGRAM_SECONDS, _SCENARIO_SECONDS, _RANK_SECONDS = 2.0, 2.0, 0.4


@dataclass(frozen=True)
class Ranked:
    #: From 0, the case that catches the most for its time.
    place: int
    #: As measured under `reach`, which is slower than a run.
    seconds: float
    #: The lowest `--fsdp-strength` that runs it.
    strength: int
    #: Those that it turns out to need, beside those that its marks name.
    features: frozenset[str]


@cache
def _table() -> dict[str, Ranked]:
    rows = (line.split("\t") for line in TABLE.read_text(encoding="utf-8").splitlines())
    return {
        f"suites/test_{name}": Ranked(place, float(seconds), int(strength), frozenset(features))
        for place, (name, seconds, strength, *features) in enumerate(rows)
    }


def ranked(case: Case) -> Ranked:
    """A case that has not been measured comes last, and is part of every run."""
    unknown = Ranked(len(_table()), _RANK_SECONDS * min(case.world_size, 8), 1, frozenset())
    return _table().get(case.id, unknown) if case.is_bundled else unknown


def lowest_strength(case: Case, rows: Rows) -> int | None:
    """`None` where this implementation needs no program for the case, or does not answer for its subject."""
    if case.is_for_pytorch and not rows.offer.owns_tools:
        return None
    if case.portion is not None:
        return 2 if rows.are_unrestricted and _offered_scenarios(case.portion, rows.offer) else None
    return ranked(case).strength if case.row is None else rows.strength(case.row)


def seconds(case: Case, offer: Offer) -> float:
    if not _is_offered(case, offer):
        return 0.0
    if case.portion is not None:
        return _SCENARIO_SECONDS * _offered_scenarios(case.portion, offer)
    return ranked(case).seconds if case.program is None else _PROGRAM_SECONDS * cost(case.program)


def smoke(cases: Iterable[Case], rows: Rows) -> set[str]:
    """The best case of every claimed profile, then the best of all the others while time is left."""
    offer = rows.offer
    # Importing an extra takes as long as dozens of cases.
    cases = [case.fitted(rows) for case in cases if lowest_strength(case, rows) == 1 and not case.lacks]
    usable = [case for case in cases if _is_offered(case, offer) and not case.extra_module]
    usable.sort(key=lambda case: ranked(case).place)
    # A single rank shows few faults, and a refusal or a warning fails no run.
    telling = sorted(usable, key=lambda case: (case.world_size == 1, case.level is not Level.MUST))
    best = {clause.profile: case for case in reversed(telling) for clause in case.clauses}
    # No engine can decline `core`, so each of its clauses counts like a profile.
    best |= {c.id: case for case in reversed(telling) for c in case.clauses if c.profile == CORE}
    chosen = {case.id: case for case in best.values()}
    left = _SMOKE_SECONDS - sum(seconds(case, offer) for case in chosen.values())
    for case in usable:
        if case.id not in chosen and seconds(case, offer) <= left:
            chosen[case.id] = case
            left -= seconds(case, offer)
    return set(chosen)


def parts_of_equal_time(costs: Sequence[float], count: int) -> list[int]:
    """For each cost, the index of its part: the dearest first, each to the part that has the least."""
    totals, parts = [0.0] * count, [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        parts[index] = min(range(count), key=totals.__getitem__)
        totals[parts[index]] += costs[index] + 0.01  # or all that costs nothing would go to one part
    return parts


def _offered_scenarios(portion: int, offer: Offer) -> int:
    from fsdp_conformance.authoring.scenarios import rides  # It imports all suites.

    return sum(_is_offered(ride.scenario, offer) for ride in rides(portion, 2))


def _is_offered(case: Case, offer: Offer) -> bool:
    needs = {*map(str, case.features), *ranked(case).features}
    has_size = offer.world_sizes is None or case.world_size in offer.world_sizes
    return needs <= offer.features and has_size and (offer.has_device or not case.min_devices)
