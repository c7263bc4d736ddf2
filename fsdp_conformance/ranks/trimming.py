"""Runs a failing hand-written case without each of its settings, to learn which of them play no part."""

from collections.abc import Generator

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.authoring.scenarios import only_trains
from fsdp_conformance.judging.attempt import Attempt
from fsdp_conformance.judging.verdict import judge
from fsdp_conformance.programs.exploration import is_same_error
from fsdp_conformance.ranks.programs import Play
from fsdp_conformance.report.evidence import is_race
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.setup import OPTIONAL_FIELDS

#: In one run. A badly broken engine fails hundreds of cases.
_MOST_REPLAYS = 100


class Trimmer:
    def __init__(self, play: Play) -> None:
        self._play, self._replays = play, 0

    def find_needless(
        self, case: Case, result: CaseResult, attempt: Attempt
    ) -> Generator[bool | None, None, None]:
        """Fills in `result.needless`."""
        if result.verdict is not Verdict.FAIL or not case.is_bundled:
            return
        # Without its setting, a case's own assertion (that shards are on the host, say) fails on any engine.
        if not (only_trains(case) or result.where or is_race(result)):
            return
        used, without = attempt.features, list[str]()
        for feature in OPTIONAL_FIELDS:
            if feature not in used or self._replays >= _MOST_REPLAYS:
                continue
            self._replays += 1
            replay = yield from self._play(case, case.trigger, without=(*without, feature))
            judge(replay, again := CaseResult("", "", [], Verdict.NOT_RUN, 0.0))
            is_gone = feature not in replay.features  # or the case has another way to use it
            if is_gone and again.verdict is Verdict.FAIL and is_same_error(again, result):
                without.append(feature)
        result.needless = sorted(without)
