"""Runs the cases on the changes to a package: each change alone at first, then the rest together.

Most changes fail one of their first cases. One that does not would cost a whole run of the suites, so those
share a run, and a case that fails in it is traced to its change. A catch always counts for one change alone.
One change can hide another, so the few that are left then run alone where they had company.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.mutants.attempts import Pursuit
from fsdp_conformance.mutants.bench import CATCHES, gist, load_engine
from fsdp_conformance.mutants.operators import Change
from fsdp_conformance.mutants.package import Package
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.spec.errors import SetupError, type_name

#: Tracing a catch in a shared run costs about as much as this many cases.
_CASES_ALONE = 16
#: Beside other changes, a case gets so many seconds and so many times its usual time. Tracing a change that
#: loops takes several runs, and each would wait for the whole timeout. The run that counts still has that.
_SPARE_SECONDS, _SLOWDOWN = 6.0, 3
#: What older code raises when the attributes and signatures around it have changed.
_MISFITS = frozenset(map(type_name, (AttributeError, NameError, TypeError)))


class Screening:
    """What it finds out goes into `attempts`."""

    def __init__(
        self,
        package: Package,
        runner: Runner,
        changes: dict[str, Change],
        attempts: dict[str, Pursuit],
        cases: Sequence[Case],
    ) -> None:
        self._package, self._runner, self._changes, self._attempts = package, runner, changes, attempts
        self._cases = package.most_different_first(cases)
        self._reaching = {name: package.reaching(change) for name, change in changes.items()}
        self._open = {name: ids - set(attempts[name].passed) for name, ids in self._reaching.items()}
        #: How many changes each case has caught, by file. Those that have are tried first.
        self._catches = Counter[tuple[str, str]]()

    def cases_left(self, names: Sequence[str]) -> list[Case]:
        wanted = set().union(*(self._open[name] for name in names if not self._attempts[name].caught_by))
        return [case for case in self._cases if case.id in wanted]

    def try_alone(self, name: str) -> None:
        """Raises `SetupError` if the change cannot be applied, or is older code that no longer fits."""
        file = self._changes[name].file
        cases = sorted(self.cases_left([name]), key=lambda case: -self._catches[file, case.id])
        cases = cases[: max(_CASES_ALONE - len(self._attempts[name].passed), 0)]
        for position, case in enumerate(cases):
            # Most fail their first case, so no other starts beside that.
            result = self._result([name], case, cases[position + 1 :] if position else ())
            fails_at_once = result.verdict in CATCHES and not self._attempts[name].passed
            if self._package.older and fails_at_once and _MISFITS & set(self._runner.raised_types):
                raise SetupError(f"it does not fit the newer code, and raises {self._runner.raised_types[0]}")
            self._record(name, case, result)
            if self._attempts[name].caught_by:
                return

    def groups(self, names: Sequence[str]) -> Iterator[list[str]]:
        """Each is for `try_together`. A change that was put out of one comes again in a later one."""
        while names := [name for name in names if self.cases_left([name])]:
            group: list[str] = []
            for name in names:
                if not any(self._changes[name].overlaps(self._changes[other]) for other in group):
                    group.append(name)
            yield group

    def try_together(self, group: list[str]) -> Iterator[None]:
        """Yields after each of the group's `cases_left`."""
        cases = self.cases_left(group)
        hurried = [*map(self._hurried, cases)]
        for position, case in enumerate(cases):
            while suspects := [name for name in group if case.id in self._open[name]]:
                self._apply(group)
                self._runner.plan(
                    [c for c in hurried[position:] if any(c.id in self._open[name] for name in group)]
                )
                result = self._runner.run(hurried[position])
                present = [name for name in group if case.id in self._reaching[name]]
                if not self._is_disturbed(case, result):
                    for name in suspects:
                        self._record(name, case, result)
                        self._attempts[name].shared += [case.id] * (len(present) > 1)
                    break
                name = self._trace(present, hurried[position])
                if name in suspects:
                    self._record(name, case, self._result([name], case))
                group = [other for other in group if other != name]
            yield

    def try_apart(self, name: str) -> Iterator[None]:
        """Yields after each of the cases that the change has passed only beside others."""
        attempt = self._attempts[name]
        shared = set(attempt.shared)
        cases = [case for case in self._cases if case.id in shared]
        for position, case in enumerate(cases):
            result = self._result([name], case, cases[position + 1 :])
            attempt.shared.remove(case.id)
            if result.verdict in CATCHES:
                self._record(name, case, result)
                return
            yield

    def _hurried(self, case: Case) -> Case:
        seconds = _SPARE_SECONDS + _SLOWDOWN * self._package.sound[case.id].seconds
        return replace(case, slowness=min(case.slowness, seconds / self._runner.settings.timeout))

    def _trace(self, suspects: list[str], case: Case) -> str:
        """The one that disturbs the case when it is added to those before it."""

        def disturbs(last: int) -> bool:
            return self._is_disturbed(case, self._result(suspects[: last + 1], case))

        return suspects[bisect_left(range(len(suspects) - 1), True, key=disturbs)]

    def _is_disturbed(self, case: Case, result: CaseResult) -> bool:
        return result.verdict is not self._package.sound[case.id].verdict

    def _result(self, names: list[str], case: Case, later: Sequence[Case] = ()) -> CaseResult:
        self._apply(names)
        self._runner.plan([case, *later])
        return self._runner.run(case)

    def _apply(self, names: list[str]) -> None:
        files = self._package.changed_files(self._changes[name] for name in names)
        load_engine(self._runner, self._runner.settings.adapter, files)

    def _record(self, name: str, case: Case, result: CaseResult) -> None:
        self._open[name].discard(case.id)
        if result.verdict in CATCHES:
            self._attempts[name].caught_by = f"{case.id} ({gist(result)})"
            self._catches[self._changes[name].file, case.id] += 1
        else:
            self._attempts[name].passed.append(case.id)
