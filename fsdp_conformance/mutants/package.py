"""Mechanical mutation of an installed implementation. A change meets only the cases that reach it."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.errors import SetupError
from fsdp_conformance.mutants.bench import CATCHES, breadth_first
from fsdp_conformance.mutants.mechanical import Attempt
from fsdp_conformance.mutants.operators import Change, changes_in
from fsdp_conformance.mutants.reach import source_files
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.files import read_text
from fsdp_conformance.results import Report
from fsdp_conformance.spec.verdicts import Verdict

#: A case that takes longer is tried after all those that do not.
_QUICK_SECONDS = 0.6


@dataclass
class Package:
    """`reach` is what the command of that name wrote, and `report` that of the same, unmutated run."""

    name: str
    reach: Path
    report: Report
    #: How many changes each case has caught, by file. Those that have are tried first.
    _catches: Counter[tuple[str, str]] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._root, self._files = source_files(self.name)
        try:
            data = json.loads(read_text(self.reach, "reach file", 1 << 28))
            measured, self._ids, self._statements = data["package"], data["cases"], data["files"]
        except (ValueError, KeyError, TypeError):
            raise SetupError(
                f"{self.reach} is not what `fsdp-conformance reach` writes. Run that again."
            ) from None
        if source_files(measured)[0] != self._root:
            raise SetupError(
                f"{self.reach} is about {measured}. Run `fsdp-conformance reach {self.name}` first."
            )
        self._passing = {case.id: case.seconds for case in self.report.cases if case.verdict is Verdict.PASS}

    def sample(self, seed: int) -> dict[str, Change]:
        """All changes that some case reaches, in an order that depends on the seed. Their names do not."""
        named = {name: change for name, change in self._changes() if self._reaching(change)}
        return dict(sorted(named.items(), key=lambda item: _digest(f"{seed} {item[0]}")))

    def _changes(self) -> Iterator[tuple[str, Change]]:
        seen = Counter[str]()
        for file in self._files:
            for change in changes_in(str(file.relative_to(self._root)), file.read_text(encoding="utf-8")):
                seen[key := f"{change.file} {change.function} {change.old} {change.new}"] += 1
                yield _digest(f"{key} {seen[key]}")[:8], change

    def _reaching(self, change: Change) -> set[str]:
        earlier = [s for s in self._statements.get(change.file, ()) if s["line"] <= change.line]
        statement = max(earlier, key=lambda s: s["line"], default={"cases": ()})
        return {self._ids[number] for number in statement["cases"]}

    def cases_for(self, change: Change, cases: Sequence[Case]) -> list[Case]:
        """Those that reach it and pass without it, likeliest first."""
        reaching = self._reaching(change) & self._passing.keys()
        own = breadth_first(case for case in cases if case.id in reaching)
        return sorted(
            own, key=lambda c: (-self._catches[change.file, c.id], self._passing[c.id] > _QUICK_SECONDS)
        )

    def pursue(
        self, runner: Runner, change: Change, attempt: Attempt, cases: Sequence[Case], seconds: float
    ) -> None:
        """Run those of `cases` that it has not passed yet, until one catches it or the time is up."""
        path, deadline = self._root / change.file, time.monotonic() + seconds
        runner.use_adapter(
            runner.settings.adapter, ((str(path), change.apply(path.read_text(encoding="utf-8"))),)
        )
        if not (left := [case for case in cases if case.id not in set(attempt.passed)]):
            return
        runner.machines  # noqa: B018 - raises if the change cannot be applied
        runner.plan(left)
        for case in left:
            if (verdict := runner.run(case).verdict) in CATCHES:
                attempt.caught_by = f"{case.id} ({verdict})"
                self._catches[change.file, case.id] += 1
                return
            attempt.passed.append(case.id)
            if time.monotonic() > deadline:
                return


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
