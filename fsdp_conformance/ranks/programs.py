"""Takes a case that is a generated program to its verdict, over as many attempts as its failures need."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.judging.attempt import Attempt
from fsdp_conformance.judging.refusals import judge_refusable
from fsdp_conformance.judging.verdict import judge
from fsdp_conformance.programs.covering import stored_programs, triples
from fsdp_conformance.programs.exploration import Exploration, Explorer, as_refusal, pairs_of
from fsdp_conformance.programs.own_model import adapted, given_program
from fsdp_conformance.programs.program import Program
from fsdp_conformance.ranks.messages import Machine
from fsdp_conformance.report.results import CaseResult, Cause, Pairs
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.settings import Settings

Play = Callable[..., Generator[bool | None, None, Attempt]]


class ProgramJudge:
    """`play` makes one attempt at a case, and takes further fields of its `Job`."""

    def __init__(self, play: Play, settings: Settings, machine: Machine) -> None:
        self._play, self._settings, self._machine = play, settings, machine
        self._explorer = Explorer(self._run)
        self._case: Case

    def evaluate(self, case: Case, blank: CaseResult) -> Generator[bool | None, None, CaseResult]:
        assert case.program is not None
        self._case = case  # Every such case runs the program that its job names.
        machine, found = self._machine, Exploration()
        for_own_model = self._settings.model is not None
        given = given_program(self._settings.given_choices, for_own_model)
        wanted = [
            adapted(program, given, for_own_model)
            for program in (case.program, *self._share_of_triples(case.program))
        ]
        admitted = [
            p.admitted(machine.features, machine.device != "cpu", machine.world_sizes) for p in wanted
        ]
        if not self._settings.shrinks:
            first = yield from self._run(admitted[0], False)
            result = yield from as_refusal(self._run, admitted[0], first)
            return replace(result, id=blank.id, suite=blank.suite, clauses=blank.clauses)
        for program in admitted:
            yield from self._explorer.explore(program, found)
        return _summary(blank, wanted[0], admitted[0], found)

    def _share_of_triples(self, program: Program) -> tuple[Program, ...]:
        stored = stored_programs()
        if self._settings.strength < 3 or program not in stored:
            return ()
        return triples(self._settings.seed)[stored.index(program) :: len(stored)]

    def _run(self, program: Program, may_refuse: bool) -> Generator[bool | None, None, CaseResult]:
        case = self._case

        def play(trigger: bool | None = None, **job: bool) -> Generator[bool | None, None, Attempt]:
            chosen = program.keeping(program.choices - program.refusable) if trigger is False else program
            return self._play(
                replace(case, world_size=chosen.world_size), trigger, program=str(chosen), **job
            )

        result = CaseResult("", "", [], Verdict.NOT_RUN, 0.0, world_size=program.world_size)
        if may_refuse:
            return (yield from judge_refusable(play, result))[0]
        judge((yield from play()), result)
        return result


def _summary(blank: CaseResult, wanted: Program, admitted: Program, found: Exploration) -> CaseResult:
    def gravity(item: tuple[Program, CaseResult]) -> tuple[object, ...]:
        verdict = item[1].verdict
        return (
            verdict is not Verdict.ERROR,
            not verdict.is_failure,
            not item[1].silent,
            verdict is not Verdict.REFUSED,
            str(item[0]),
        )

    causes = sorted(found.causes.items(), key=gravity)
    judged = pairs_of(admitted) & set().union(*(pairs_of(program) for program, _ in found.passed))
    # A pair that is itself a cause of failure has been judged too.
    judged |= {tuple(c.words) for c, r in causes if r.verdict.is_failure and len(c.words) == 2} & pairs_of(
        admitted
    )
    declined = [cause.choices for cause, result in causes if not result.verdict.is_failure]
    unjudged = pairs_of(admitted) - judged
    hidden = {pair for pair in unjudged if not any(cause <= set(pair) for cause in declined)}
    declined_pairs, hidden_pairs = (
        sorted(map(" ".join, each)) for each in (pairs_of(wanted) - judged - hidden, hidden)
    )
    runs = [result for _, result in (*found.passed, *causes)]
    shared: dict[str, Any] = {
        "id": blank.id,
        "suite": blank.suite,
        "clauses": blank.clauses,
        "seconds": round(sum(result.seconds for result in runs), 4),
        "features": blank.features,
        "pairs": Pairs(declined_pairs, hidden_pairs, sorted(wanted.choices)),
    }
    shown = [
        (cause, result) for cause, result in causes if result.verdict.is_judged or result.verdict.is_failure
    ]
    if not shown:
        passed = max(
            (result for _, result in found.passed), key=lambda result: result.margin or 0, default=None
        )
        return replace(passed or runs[0], **shared)
    listed = [Cause(c.words, r.verdict, r.message, r.silent, r.declared, r.difference) for c, r in shown]
    declared = all(cause.declared for cause in listed if cause.verdict is Verdict.REFUSED)
    return replace(
        shown[0][1], **shared, causes=listed, declared=declared and listed[0].verdict is Verdict.REFUSED
    )
