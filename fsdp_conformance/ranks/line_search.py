"""Runs a failing case once more, to learn which lines of the engine led to its wrong number or exception."""

from collections import defaultdict
from collections.abc import Generator

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.authoring.scenarios import attempt_for
from fsdp_conformance.judging.attempt import Raised
from fsdp_conformance.judging.verdict import root_cause
from fsdp_conformance.ranks.programs import Play
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.report.symptoms import by_cause, signature
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.job import Mode, Tracing

#: In one run, for each way of tracing. A badly broken engine fails hundreds of cases in the same few ways.
_MOST_REPLAYS = 30


class LineSearch:
    def __init__(self, play: Play) -> None:
        self._play = play
        self._seen: dict[Tracing, set[object]] = defaultdict(set)

    def name_lines(self, case: Case, result: CaseResult) -> Generator[bool | None, None, None]:
        """Fills in `writers` or `trail`, for the first failure of each kind."""
        for part in by_cause(result) if case.mode is Mode.PROCESS else ():
            choices = part.causes[0].choices if part.causes else None
            if (difference := part.difference) is not None:
                kind = (difference.what, difference.look, *(part.clauses if choices is None else choices))
                again = yield from self._replay(case, choices, Tracing.WRITERS, kind)
                found = again and again.difference
                if found and (found.what, found.step) == (difference.what, difference.step):
                    difference.writers = found.writers
            elif part.where and part.verdict is Verdict.FAIL:
                again = yield from self._replay(case, choices, Tracing.TRAIL, (part.where, signature(part)))
                if again and again.where == part.where:
                    (part.causes[0] if part.causes else result).trail = list(again.trail)

    def _replay(
        self, case: Case, choices: list[str] | None, tracing: Tracing, kind: object
    ) -> Generator[bool | None, None, Raised | None]:
        seen = self._seen[tracing]
        if kind in seen or len(seen) >= _MOST_REPLAYS:
            return None
        seen.add(kind)
        if choices is None:
            attempt = yield from self._play(case, case.trigger, tracing=tracing)
        else:
            sized, program = attempt_for(case, choices)
            attempt = yield from self._play(sized, program=str(program), tracing=tracing)
        cause = root_cause(attempt)
        return cause if isinstance(cause, Raised) else None
