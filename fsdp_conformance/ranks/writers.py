"""Runs a case that gave a wrong number once more, to learn which lines of the engine wrote that number."""

from collections.abc import Generator

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.authoring.scenarios import attempt_for
from fsdp_conformance.judging.verdict import root_cause
from fsdp_conformance.ranks.programs import Play
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.report.symptoms import by_cause
from fsdp_conformance.trial.job import Mode

#: In one run. A badly broken engine fails hundreds of cases in the same few ways.
_MOST_REPLAYS = 30


class WriterSearch:
    def __init__(self, play: Play) -> None:
        self._play = play
        self._seen: set[tuple[object, ...]] = set()

    def name_writers(self, case: Case, result: CaseResult) -> Generator[bool | None, None, None]:
        """Fills in the `writers` of the first difference of each kind, for each clause or cause."""
        for part in by_cause(result) if case.mode is Mode.PROCESS else ():
            if (difference := part.difference) is None:
                continue
            choices = part.causes[0].choices if part.causes else None
            kind = (difference.what, difference.look, *(part.clauses if choices is None else choices))
            if kind in self._seen or len(self._seen) >= _MOST_REPLAYS:
                continue
            self._seen.add(kind)
            if choices is None:
                attempt = yield from self._play(case, case.trigger, tracks_writers=True)
            else:
                sized, program = attempt_for(case, choices)
                attempt = yield from self._play(sized, program=str(program), tracks_writers=True)
            again = getattr(root_cause(attempt), "difference", None)
            if again is not None and (again.what, again.step) == (difference.what, difference.step):
                difference.writers = again.writers
