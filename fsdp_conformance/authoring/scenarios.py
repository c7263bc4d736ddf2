"""Which hand-written cases can run in other set-ups, and which case of `combinations` takes each."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.authoring.description import Case, names_used, written_method
from fsdp_conformance.authoring.marks import marks_of
from fsdp_conformance.programs.overlay import SETUPS
from fsdp_conformance.programs.program import Program
from fsdp_conformance.spec.clause import Level
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.job import Mode

#: With one of these, a case expects something of its own, which may hold in its own set-up only.
_OWN_EXPECTATIONS = frozenset(
    {"AssertionError", "Mismatch", "compare", "must_raise", "exchange", "collectives", "memory_meter"}
    | {"api", "context", "start_wrapped", "check_timing_independence", "overlaps", "user_model"}
)
_OWN_WORLD = frozenset({"world_size", "rank", "layout"})
#: With one of these, a case starts its backward where no loss scaler sees it.
_OWN_BACKWARD = frozenset({"accumulate_by", "step_on_tokens"})


@dataclass(frozen=True)
class Ride:
    scenario: Case
    setup: Program

    @property
    def word(self) -> str:
        """How a cause names the scenario."""
        return f"scenario={self.scenario.suite}.{self.scenario.address.method}".lower()


def rides(portion: int, strength: int) -> list[Ride]:
    """By default a method has the set-up of one rank and one other. At strength 3 its grid has them all."""
    portions = sum(case.portion is not None for case in suite_cases())
    return [ride for ride in _all_rides(strength > 2) if _number(ride.word) % portions == portion - 1]


def attempt_for(case: Case, words: Sequence[str]) -> tuple[Case, Program]:
    """What runs one cause of a generated case again: that case, or the scenario that the cause names."""
    named = [word for word in words if word.startswith("scenario=")]
    program = Program.parse(" ".join(word for word in words if word not in named))
    if not named:
        return replace(case, world_size=program.world_size), program
    found = next((ride.scenario for ride in _all_rides(True) if ride.word == named[0]), None)
    if found is None:
        raise SetupError(f"The suites no longer have {named[0]}. Run them again for a new report.")
    return sized_for(replace(found, id=case.id), program), program


def sized_for(scenario: Case, setup: Program) -> Case:
    """A scenario keeps its own number of ranks unless the set-up has a mesh."""
    return replace(scenario, world_size=setup.world_size) if setup["mesh"] else scenario


@cache
def _all_rides(is_exhaustive: bool) -> tuple[Ride, ...]:
    by_method = defaultdict(list)
    for case in filter(_is_scenario, suite_cases()):
        by_method[written_method(case)].append(case)
    drawn = (ride for points in by_method.values() for ride in _rides_of(points, is_exhaustive))
    return tuple(r for r in drawn if not (r.setup["scaling"] and names_used(r.scenario) & _OWN_BACKWARD))


def _rides_of(points: list[Case], is_exhaustive: bool) -> Iterator[Ride]:
    first = points[0]
    has_own_world = names_used(first) & _OWN_WORLD and not _is_marked(first)
    setups = [each for each in SETUPS if not (each["mesh"] and has_own_world)]
    if is_exhaustive or _is_marked(first):
        yield from (Ride(point, setup) for point in points for setup in setups)
        return
    # By its name, so that a new case moves no other. The first two set-ups have most at stake.
    number, weighted = _number(written_method(first).__name__), [*setups[:2], *setups]
    size = min((point.world_size for point in points), key=lambda size: (size == 1, size))
    cheapest = [point for point in points if point.world_size == size]
    point, drawn = cheapest[number // len(weighted) % len(cheapest)], weighted[number % len(weighted)]
    # One rank costs next to nothing, and engines have shortcuts for it.
    yield from (Ride(point, each) for each in setups if each is drawn or each["mesh"] == "one")


def _is_scenario(case: Case) -> bool:
    if case.program is not None or case.level is not Level.MUST or case.mode is not Mode.PROCESS:
        return False
    if case.extra_module or case.lacks or case.is_for_pytorch:
        return False
    return _is_marked(case) or only_trains(case)


def only_trains(case: Case) -> bool:
    """Whether the oracle alone judges it."""
    names = names_used(case)
    asserts = names & _OWN_EXPECTATIONS or any(name.startswith("assert") for name in names)
    return "start" in names and "drive" not in names and not asserts


def _is_marked(case: Case) -> bool:
    return bool(marks_of(written_method(case)).get("in_every_setup"))


def _number(name: str) -> int:
    return zlib.crc32(name.encode())
