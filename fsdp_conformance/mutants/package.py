"""The mechanical changes to an installed implementation, and the cases that reach each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.mutants.operators import Change, apply_all, changes_in, named, shuffled
from fsdp_conformance.mutants.reach import Reach, source_files
from fsdp_conformance.mutants.undoing import undone_in
from fsdp_conformance.programs.exploration import avoiding
from fsdp_conformance.programs.program import Program, pairs_of
from fsdp_conformance.ranks.runner import Runner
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
    #: The same package in older versions. With them, the changes are those since then, undone.
    older: Sequence[Path] = ()

    def __post_init__(self) -> None:
        self._root, self._files = source_files(self.name)
        reach = read_json(self.reach, Reach, "what `fsdp-conformance reach` writes", "Run that again.")
        self._ids, self._statements = reach.cases, reach.files
        if source_files(reach.package)[0] != self._root:
            raise SetupError(
                f"{self.reach} is about {reach.package}. Run `fsdp-conformance reach {self.name}` first."
            )
        #: Without a change. Only these can catch one. Those with causes passed in part: see `steered`.
        self.sound = {
            case.id: case
            for case in self.report.cases
            if (case.pairs if case.causes else case.verdict in (Verdict.PASS, Verdict.REFUSED))
        }

    def steered(self, cases: Sequence[Case], runner: Runner) -> list[Case]:
        """A generated program with known causes gives way to the most of it that passes without them.

        Choices that no earlier one has kept go first, or one that is part of many causes would never run.
        """
        changed, kept = {}, set[str]()

        def news(program: Program) -> tuple[int, int]:
            return len(program.choices - kept), len(program.choices)

        for case in cases:
            if case.program is not None and case.id in self.sound and self.sound[case.id].causes:
                causes = [Program.parse(" ".join(each.choices)) for each in self.sound.pop(case.id).causes]
                pairs = pairs_of(case.program)
                new = {pair for pair in pairs if not kept.issuperset(pair)}
                program = max((avoiding(case.program, causes, each) for each in (new, pairs)), key=news)
                kept |= program.choices
                changed[case.id] = replace(case, program=program, world_size=program.world_size)
        if changed:
            runner.plan(list(changed.values()))
        for case in changed.values():
            if (result := runner.run(case)).verdict is Verdict.PASS:
                self.sound[case.id] = result
        return [changed.get(case.id, case) for case in cases]

    def sample(self, seed: int) -> dict[str, Change]:
        """All changes that a sound case reaches, in an order that depends on the seed. Their names do not."""
        names = [str(file.relative_to(self._root)) for file in self._files]
        if self.older:
            changes = {name: c for folder in self.older for name, c in self._undone(names, folder).items()}
        else:
            changes = named(c for name in names for c in changes_in(name, _source(self._root / name)))
        drawn = {name: changes[name] for name in shuffled(changes, seed) if self.reaching(changes[name])}
        return _one_for_each_place(drawn) if self.older else drawn

    def _undone(self, names: list[str], folder: Path) -> dict[str, Change]:
        if not (common := [name for name in names if (folder / name).is_file()]):
            raise SetupError(
                f"--undo: {folder} has none of the files of {self.name}, such as {names[-1]}. "
                "Name the package's own folder in the older version."
            )
        sources = ((name, _source(self._root / name), _source(folder / name)) for name in common)
        return named(change for each in sources for change in undone_in(*each))

    def reaching(self, change: Change) -> set[str]:
        earlier = [s for s in self._statements.get(change.file, ()) if s.line <= change.line]
        numbers = max(earlier, key=lambda s: s.line).cases if earlier else []
        return {self._ids[number] for number in numbers} & self.sound.keys()

    def changed_files(self, changes: Iterable[Change]) -> tuple[tuple[str, str], ...]:
        by_file = defaultdict(list)
        for change in changes:
            by_file[self._root / change.file].append(change)
        return tuple((str(path), apply_all(own, _source(path))) for path, own in by_file.items())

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


def _source(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _one_for_each_place(changes: dict[str, Change]) -> dict[str, Change]:
    """Several versions undo the same fix, each in its own words. It must count once."""
    kept: dict[str, Change] = {}
    for name, change in changes.items():
        if not any(map(change.overlaps, kept.values())):
            kept[name] = change
    return kept
