"""Takes a case that is a generated program to its verdict, over as many attempts as its failures need."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fsdp_conformance.authoring import scenarios
from fsdp_conformance.authoring.description import Case
from fsdp_conformance.judging.attempt import Attempt
from fsdp_conformance.judging.refusals import judge_refusable
from fsdp_conformance.judging.verdict import judge
from fsdp_conformance.programs.exploration import Exploration, Explorer, Knowledge, as_refusal, is_same_error
from fsdp_conformance.programs.own_model import given_program
from fsdp_conformance.programs.program import Pair, Program, pairs_of
from fsdp_conformance.programs.rows import Offer, Rows
from fsdp_conformance.report.results import CaseResult, Cause, Pairs
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.settings import Settings

Play = Callable[..., Generator[bool | None, None, Attempt]]


def rows_for(settings: Settings, offer: Offer) -> Rows:
    for_own_model = settings.model is not None
    return Rows(offer, given_program(settings.given_choices, for_own_model), for_own_model)


class ProgramJudge:
    """`play` makes one attempt at a case, and takes further fields of its `Job`."""

    def __init__(self, play: Play, settings: Settings, rows: Rows) -> None:
        self._play, self._settings, self._rows = play, settings, rows
        self._known = Knowledge(settings.known_causes)
        #: For an engine whose simplest program fails a monitor, as all others then would.
        self._known_unmonitored = Knowledge(settings.known_causes)
        self._functions: dict[Program, frozenset[str]] = {}

    def evaluate(
        self, case: Case, blank: CaseResult
    ) -> Generator[bool | None, None, tuple[CaseResult, frozenset[str]]]:
        """Returns the result, and the marks of the functions that it rests on."""
        assert case.program is not None
        rows, found = self._rows, Exploration()
        own: Sequence[tuple[Program, set[Pair] | None]] = [(case.program, None)]
        if case.row is not None:
            strength = self._settings.strength
            own = [(program, duties if strength > 1 else None) for program, duties in rows.programs(case.row)]
        wanted, first = rows.wanted(own[0][0]), rows.fitted(own[0][0])
        run = partial(self._run, case)
        if not self._settings.shrinks:
            result = yield from as_refusal(run, first, (yield from run(first, False)))
            return replace(result, id=blank.id, suite=blank.suite, clauses=blank.clauses), self._functions[
                first
            ]
        explorer = self._explorer(case)
        simplest = yield from explorer.result(Program())
        if is_unmonitored := simplest.verdict is Verdict.FAIL and Program() not in self._known.early_failures:
            explorer = Explorer(partial(run, oracle_only=True), self._known_unmonitored)
        if case.row is not None and self._settings.strength > 2:
            failing = yield from explorer.failing_suspects(rows.choices)
            own = [*own, *((program, None) for program in rows.triples(case.row, failing))]
        for program, duties in own:
            fitted = rows.fitted(program)
            yield from explorer.explore(fitted, pairs_of(fitted) if duties is None else duties, found)
        if is_unmonitored:  # Its passes judge no pair.
            found = Exploration({Program(): simplest, **found.causes})
        judged = (*found.causes, *(program for program, _ in found.passed))
        functions = frozenset().union(*map(self._functions.__getitem__, judged))
        return _summary(blank, wanted, first, found), functions

    def evaluate_scenarios(
        self, case: Case, blank: CaseResult, can_start: Callable[[Case], bool]
    ) -> Generator[bool | None, None, CaseResult]:
        assert case.portion is not None
        causes: dict[tuple[str, ...], CaseResult] = {}
        others: list[CaseResult] = []
        for ride in scenarios.rides(case.portion, self._settings.strength):
            scenario, setup = replace(ride.scenario, id=case.id), self._rows.offer.admitted(ride.setup)
            if can_start(scenario):
                found = yield from self._ride(case, scenario, setup)
                others += [result for _, result in found.passed]
                for cause, result in found.causes.items():
                    word = [] if self._known.causes.get(cause) is result else [ride.word]
                    causes[(*cause.words, *word)] = result
        unjudged = replace(blank, message="none of its scenarios can run on this machine")
        return _with_causes(blank, list(causes.items()), others or [unjudged])

    def _ride(self, case: Case, scenario: Case, setup: Program) -> Generator[bool | None, None, Exploration]:
        def run(program: Program, _: bool) -> Generator[bool | None, None, CaseResult]:
            sized = scenarios.sized_for(scenario, program)
            result = CaseResult("", "", [], Verdict.NOT_RUN, 0.0, world_size=sized.world_size)
            judge((yield from self._play(sized, program=str(program))), result)
            return result

        explorer, found = Explorer(run, Knowledge()), Exploration()
        result = yield from explorer.result(setup)
        if not result.verdict.is_failure:
            return Exploration(passed=[(setup, result)])
        judge((yield from self._play(scenario)), alone := replace(result))
        if is_same_error(alone, result):  # Its own case reports that.
            return found
        if not self._settings.shrinks:
            return Exploration({setup: result})
        for cause in (yield from explorer.causes_in(setup)):
            # If the generated model gives the same error in that set-up, the scenario plays no part.
            own, shared = explorer.known.causes[cause], (yield from self._explorer(case).causes_in(cause))
            alike = [each for each in shared if is_same_error(self._known.results[each], own)]
            found.causes |= {each: self._known.causes[each] for each in alike} or {cause: own}
        return found

    def _explorer(self, case: Case) -> Explorer[bool | None]:
        run = partial(self._run, case)
        return Explorer(run, self._known, partial(run, may_refuse=False, oracle_only=True))

    def _run(
        self, case: Case, program: Program, may_refuse: bool, oracle_only: bool = False
    ) -> Generator[bool | None, None, CaseResult]:
        def play(trigger: bool | None = None, **job: bool) -> Generator[bool | None, None, Attempt]:
            chosen = program.keeping(program.choices - program.refusable) if trigger is False else program
            sized = replace(case, world_size=chosen.world_size)
            attempt = yield from self._play(sized, trigger, program=str(chosen), **job)
            self._functions[program] = self._functions.get(program, frozenset()) | attempt.functions
            return attempt

        result = CaseResult("", "", [], Verdict.NOT_RUN, 0.0, world_size=program.world_size)
        if may_refuse:
            return (yield from judge_refusable(partial(play, oracle_only=oracle_only), result))[0]
        judge(attempt := (yield from play(oracle_only=oracle_only)), result)
        # A rank that died has not said how far it got.
        is_heard = result.verdict in (Verdict.FAIL, Verdict.TIMEOUT)
        if is_heard and not any(status.notes.matched_oracle for status in attempt.statuses.values()):
            self._known.early_failures.add(program)
        return result


def _summary(blank: CaseResult, wanted: Program, admitted: Program, found: Exploration) -> CaseResult:
    causes = found.causes.items()
    judged = pairs_of(admitted) & set().union(*(pairs_of(program) for program, _ in found.passed))
    # A pair that is itself a cause of failure has been judged too.
    judged |= {tuple(c.words) for c, r in causes if r.verdict.is_failure} & pairs_of(admitted)
    declined = [cause.choices for cause, result in causes if not result.verdict.is_failure]
    unjudged = pairs_of(admitted) - judged
    hidden = {pair for pair in unjudged if not any(cause <= set(pair) for cause in declined)}
    declined_pairs, hidden_pairs = (
        sorted(map(" ".join, each)) for each in (pairs_of(wanted) - judged - hidden, hidden)
    )
    result = _with_causes(blank, [(c.words, r) for c, r in causes], [result for _, result in found.passed])
    return replace(result, pairs=Pairs(declined_pairs, hidden_pairs, sorted(wanted.choices)))


def _with_causes(
    blank: CaseResult, causes: Sequence[tuple[Sequence[str], CaseResult]], others: list[CaseResult]
) -> CaseResult:
    """The result of the gravest cause, or else the pass that came closest to failing."""

    def gravity(item: tuple[Sequence[str], CaseResult]) -> tuple[object, ...]:
        verdict = item[1].verdict
        return (
            verdict is not Verdict.ERROR,
            not verdict.is_failure,
            not item[1].silent,
            verdict is not Verdict.REFUSED,
            " ".join(item[0]),
        )

    causes = sorted(causes, key=gravity)
    runs = [*others, *(result for _, result in causes)]
    shared: dict[str, Any] = {
        "id": blank.id,
        "suite": blank.suite,
        "clauses": blank.clauses,
        "seconds": round(sum(result.seconds for result in runs), 4),
        "features": blank.features,
    }
    shown = [(words, each) for words, each in causes if each.verdict.is_judged or each.verdict.is_failure]
    if not shown:
        best = max(runs, key=lambda each: (each.verdict is Verdict.PASS, each.margin or 0))
        if best.verdict is Verdict.UNSUPPORTED:  # What it lacks is its excuse.
            shared["features"] = best.features
        return replace(best, **shared)
    listed = [_cause(words, result) for words, result in shown]
    declared = all(cause.declared for cause in listed if cause.verdict is Verdict.REFUSED)
    return replace(
        shown[0][1], **shared, causes=listed, declared=declared and listed[0].verdict is Verdict.REFUSED
    )


def _cause(choices: Sequence[str], result: CaseResult) -> Cause:
    shown = result.verdict, result.message, result.silent, result.declared, result.difference
    return Cause(
        [*choices], *shown, where=result.where, features=result.features, world_size=result.world_size
    )
