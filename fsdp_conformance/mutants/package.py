"""The mechanical changes to an installed implementation, and the cases that reach each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.mutants.operators import Change, apply_all, changes_in, named, shuffled
from fsdp_conformance.mutants.reach import Reach, source_files
from fsdp_conformance.report.files import read_json
from fsdp_conformance.report.results import Report
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict


@dataclass
class Package:
    """`reach` is what the command of that name wrote, and `report` that of the same, unmutated run."""

    name: str
    reach: Path
    report: Report

    def __post_init__(self) -> None:
        self._root, self._files = source_files(self.name)
        reach = read_json(self.reach, Reach, "what `fsdp-conformance reach` writes", "Run that again.")
        self._ids, self._statements = reach.cases, reach.files
        if source_files(reach.package)[0] != self._root:
            raise SetupError(
                f"{self.reach} is about {reach.package}. Run `fsdp-conformance reach {self.name}` first."
            )
        #: Without a change. Only these can catch one. A generated case with a cause passed only in part.
        self.sound = {
            case.id: case
            for case in self.report.cases
            if case.verdict in (Verdict.PASS, Verdict.REFUSED) and not case.causes
        }

    def sample(self, seed: int) -> dict[str, Change]:
        """All changes that a sound case reaches, in an order that depends on the seed. Their names do not."""
        changes = named(
            change
            for file in self._files
            for change in changes_in(str(file.relative_to(self._root)), file.read_text(encoding="utf-8"))
        )
        return {name: changes[name] for name in shuffled(changes, seed) if self.reaching(changes[name])}

    def reaching(self, change: Change) -> set[str]:
        earlier = [s for s in self._statements.get(change.file, ()) if s.line <= change.line]
        numbers = max(earlier, key=lambda s: s.line).cases if earlier else []
        return {self._ids[number] for number in numbers} & self.sound.keys()

    def changed_files(self, changes: Iterable[Change]) -> tuple[tuple[str, str], ...]:
        by_file = defaultdict(list)
        for change in changes:
            by_file[self._root / change.file].append(change)
        return tuple(
            (str(path), apply_all(own, path.read_text(encoding="utf-8"))) for path, own in by_file.items()
        )

    def most_different_first(self, cases: Sequence[Case]) -> list[Case]:
        """Each runs the most statements, for its time, that those before it have not. Then again."""
        runs = dict.fromkeys(self._ids, 0)
        for bit, statement in enumerate(s for own in self._statements.values() for s in own):
            for number in statement.cases:
                runs[self._ids[number]] |= 1 << bit
        left, order, seen = [c for c in cases if c.id in self.sound and runs.get(c.id)], [], 0
        while left:
            best = max(left, key=lambda c: (runs[c.id] & ~seen).bit_count() / (self.sound[c.id].seconds + 1))
            if not runs[best.id] & ~seen:
                seen = 0
                continue
            seen |= runs[best.id]
            order.append(left.pop(left.index(best)))
        return order
