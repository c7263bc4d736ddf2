"""Runs drawn programs until one fails, and has Hypothesis shrink it."""

import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import hypothesis

from fsdp_conformance.authoring.description import describe
from fsdp_conformance.fuzz.program import Program
from fsdp_conformance.fuzz.source import CLASS_NAME, METHOD_NAME, write_source
from fsdp_conformance.fuzz.strategies import programs
from fsdp_conformance.importing import import_source
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.results import CaseResult
from fsdp_conformance.spec.verdicts import Verdict

_EXAMPLES_PER_ROUND = 300


@dataclass(frozen=True)
class Finding:
    program: Program
    result: CaseResult


class _Failed(Exception):
    pass


class _Enough(BaseException):
    """Not an `Exception`, so that Hypothesis stops rather than shrinks."""


class Search:
    def __init__(
        self, runner: Runner, *, seconds: float, shrink_seconds: float, examples: int | None = None
    ) -> None:
        self.runner = runner
        self.findings: list[Finding] = []
        self.verdicts: Counter[Verdict] = Counter()
        machine = runner.machine
        sizes = [size for size in (2, 3, 4, 1) if machine.world_sizes is None or size in machine.world_sizes]
        self._programs = programs(
            machine.features, sizes or sorted(machine.world_sizes or ()), machine.device != "cpu"
        )
        self._deadline = time.monotonic() + seconds
        self._shrink_seconds, self._examples = shrink_seconds, examples
        self._results: dict[str, CaseResult] = {}
        self._rounds = 0

    @property
    def is_over(self) -> bool:
        enough = self._examples is not None and self.verdicts.total() >= self._examples
        fails_anyway = any(not finding.program.traits() for finding in self.findings)
        return enough or fails_anyway or time.monotonic() > self._deadline

    def next_finding(self) -> Finding | None:
        """The smallest form of one more failure, or `None` once the time is up."""
        while not self.is_over:
            if finding := self._round():
                self.findings.append(finding)
                return finding
        return None

    def _round(self) -> Finding | None:
        failures: list[Finding] = []
        shrink_deadline = 0.0
        self._rounds += 1

        @hypothesis.seed(f"{self.runner.settings.seed} {self._rounds}")
        @hypothesis.settings(
            max_examples=_EXAMPLES_PER_ROUND,
            deadline=None,
            database=None,
            derandomize=False,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(self._programs)
        def probe(program: Program) -> None:
            nonlocal shrink_deadline
            if time.monotonic() > shrink_deadline if failures else self.is_over:
                raise _Enough
            if any(known.program.traits() <= program.traits() for known in self.findings):
                return
            result = self._run(program)
            if result.verdict.is_failure:
                shrink_deadline = shrink_deadline or time.monotonic() + self._shrink_seconds
                failures.append(Finding(program, result))
                raise _Failed

        with suppress(_Failed, _Enough):
            probe()
        return min(
            failures, key=lambda f: (len(f.program.traits()), len(write_source(f.program))), default=None
        )

    def _run(self, program: Program) -> CaseResult:
        source = write_source(program)
        if source not in self._results:
            file = Path(self.runner.machine.scratch, f"drawn_{id(self)}_{len(self._results)}.py")
            file.write_text(source)
            module = import_source(str(file))
            # One id for all, because a case's id seeds its numbers: shrinking then keeps the data.
            case = describe(getattr(module, CLASS_NAME), METHOD_NAME, "fuzz")
            result = self._results[source] = self.runner.run(case)
            self.verdicts[result.verdict] += 1
            del sys.modules[module.__name__]
        return self._results[source]
