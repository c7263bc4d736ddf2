"""Runs cases on one engine after another, from one warm fork server."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.authoring.ranking import ranked
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.spec.verdicts import Verdict

#: `error` is no catch: it blames the harness or the adapter. `warn` is how a case of a SHOULD fails.
CATCHES = (Verdict.FAIL, Verdict.TIMEOUT, Verdict.CRASH, Verdict.WARN)


def load_engine(
    runner: Runner, adapter: str, files: tuple[tuple[str, str], ...] = (), choices: str = ""
) -> None:
    """Have `runner` use this adapter, with `files` changed. Raises `SetupError` if that does not load."""
    settings = runner.settings
    if (settings.adapter, settings.changed_files, settings.given_choices) != (adapter, files, choices):
        runner.settings = replace(settings, given_choices=choices)
        runner.use_adapter(adapter, files)
    runner.machines  # noqa: B018 - it waits for the fork server


class Bench:
    """The unmutated engine has a runner of its own, whose ranks stay warm from one mutant to the next."""

    def __init__(self, runner: Runner, unmutated_runner: Runner) -> None:
        self._runner = runner
        self._unmutated_runner = unmutated_runner
        self._unmutated: dict[str, bool] = {}

    def run(self, adapter: str, case: Case, later: Sequence[Case] = ()) -> CaseResult:
        """The `later` cases will be asked for next, and may start early."""
        load_engine(self._runner, adapter)
        if later:
            self._runner.plan([case, *later])
        return self._runner.run(case)

    def unmutated_passes(self, case: Case) -> bool:
        """A case that fails the correct engine too proves nothing by failing a mutant."""
        if case.id not in self._unmutated:
            verdict = self._unmutated_runner.run(case).verdict
            self._unmutated[case.id] = verdict in (Verdict.PASS, Verdict.REFUSED)
        return self._unmutated[case.id]


def breadth_first(cases: Iterable[Case], hint: str = "") -> list[Case]:
    """One case of each clause, then a second of each, and so on: what differs most comes first.

    Before them come those with the words of `hint` in their id or program, and after them those that the
    default run leaves out.
    """

    def promise(case: Case) -> tuple[bool, bool]:
        is_hinted = all(word in f"{case.id} {case.program or ''}" for word in hint.split())
        return ranked(case).strength > 2, not is_hinted

    by_clause: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        by_clause[case.clauses[0].id if case.clauses else ""].append(case)
    rounds = itertools.zip_longest(*map(_spread, by_clause.values()))
    return sorted((case for each in rounds for case in each if case is not None), key=promise)


def _spread(cases: list[Case]) -> list[Case]:
    """Neighbours in a grid are alike, so jump about. A single rank shows few faults, so it comes last."""
    width = len(cases).bit_length()
    order = sorted(range(len(cases)), key=lambda index: f"{index:0{width}b}"[::-1])
    return sorted((cases[index] for index in order), key=lambda case: case.world_size == 1)


def gist(result: CaseResult) -> str:
    first_line = result.message.partition("\n")[0]
    return f"{result.verdict}: {first_line[:160]}"
