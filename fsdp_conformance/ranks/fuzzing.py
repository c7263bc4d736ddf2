"""Runs random programs. Each failure is shrunk, and its program is then run again without the cause."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fsdp_conformance.authoring.bases import FSDPTest
from fsdp_conformance.authoring.description import describe
from fsdp_conformance.authoring.marks import conforms
from fsdp_conformance.programs.factors import CHOICES
from fsdp_conformance.programs.program import Program, compatible
from fsdp_conformance.programs.source import CORRECT
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.expectations import Expectations
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.report.symptoms import by_cause
from fsdp_conformance.spec.verdicts import Verdict

_MOST_CHOICES = 14
_SIZES = 1000


class Drawn(FSDPTest):
    @conforms(CORRECT)
    def test_program(self) -> None:
        self.run_program("")  # The runner says which.


@dataclass(frozen=True)
class FailingProgram:
    program: Program
    result: CaseResult


def draw_programs(runner: Runner) -> Iterator[Program]:
    """Without end, and only from what the adapter claims."""
    offer = runner.rows.offer
    admitted, generator = offer.admitted, random.Random(runner.settings.seed)
    offered = [name for name in CHOICES if admitted(Program(frozenset({name}))).choices]
    while True:
        chosen: list[str] = []
        for name in generator.sample(offered, min(generator.randint(1, 2 * _MOST_CHOICES), len(offered))):
            if len(chosen) < _MOST_CHOICES and all(compatible(name, c, offer.owns_tools) for c in chosen):
                chosen.append(name)
        yield admitted(Program(frozenset(chosen), generator.randrange(_SIZES)))


class Search:
    """A cause that `known` allows is no finding. Pass it through `for_run` first."""

    def __init__(
        self,
        runner: Runner,
        programs: Iterator[Program],
        *,
        seconds: float,
        known: Expectations | None = None,
    ) -> None:
        self.verdicts: Counter[Verdict] = Counter()
        self._known = known
        self._runner, self._programs = runner, programs
        self._deadline = time.monotonic() + seconds

    def findings(self) -> Iterator[FailingProgram]:
        """Each cause once, until the time is up or the programs run out."""
        case, seen = describe(Drawn, "test_program", "fuzz"), set()
        for drawn in self._programs:
            result = self._runner.run(replace(case, program=drawn))
            self.verdicts[result.verdict] += 1
            for part in by_cause(result):
                if part.causes and part.verdict.is_failure:
                    program = Program.parse(" ".join(part.causes[0].choices))
                    if program not in seen:
                        seen.add(program)
                        if not (self._known and self._known.entry_for_cause(part)):
                            yield FailingProgram(program, part)
            if Program() in seen or time.monotonic() > self._deadline:  # Every program holds the simplest.
                return
