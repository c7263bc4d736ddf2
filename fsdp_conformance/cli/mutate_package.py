"""`fsdp-conformance mutants --package`."""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.cli.arguments import positive_number, whole_number
from fsdp_conformance.cli.progress import Tally
from fsdp_conformance.mutants.attempts import Pursuit, explanations, load_attempts, save_attempts
from fsdp_conformance.mutants.operators import Change
from fsdp_conformance.mutants.package import Package
from fsdp_conformance.mutants.screening import Screening
from fsdp_conformance.programs.rows import Rows
from fsdp_conformance.ranks.capacity import default_jobs
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.results import RunInfo
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import Settings

_REACH = Path("reports/latest/reach.json")
_STATE = Path("reports/latest/mechanical.json")
_SAMPLE = 100


def add_package_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("mechanical mutation").add_argument
    add("--package", metavar="PACKAGE", help="change this installed package, after `reach PACKAGE`")
    add("--fsdp-impl", metavar="NAME", help="the adapter that uses it")
    add("--reach", type=Path, metavar="FILE", help=f"beside report.json of the same run (default: {_REACH})")
    add(
        "--undo",
        type=Path,
        action="append",
        metavar="FOLDER",
        help="undo the changes since this older copy of the package; repeat it for several versions",
    )
    add("--sample", type=whole_number, metavar="N", help=f"how many changes (default: {_SAMPLE})")
    add("--seconds-each", type=positive_number, metavar="S", help="then leave it undecided")
    add("--explained", type=Path, metavar="FILE", help="reasons for the changes that no case should catch")
    add("--state", type=Path, metavar="FILE", help=f"a later run resumes here (default: {_STATE})")


def given_package_options(args: argparse.Namespace) -> list[str]:
    options = ("reach", "undo", "sample", "seconds-each", "explained", "state")
    return [f"--{name}" for name in options if getattr(args, name.replace("-", "_")) is not None]


def mutate_package(args: argparse.Namespace, choose: Callable[[Rows], Sequence[Case]], tally: Tally) -> None:
    reach = args.reach or _REACH
    if not reach.exists():
        raise SetupError(
            f"There is no {reach}. First run: "
            f"fsdp-conformance reach {args.package} --fsdp-impl {args.fsdp_impl}"
        )
    package = Package(args.package.strip(), reach, read_report(reach.parent), args.undo or ())
    settings, changes = _settings(args, package.report.run), _sample(args, package)
    if args.list:
        print("\n".join(f"{name} {change}" for name, change in changes.items()))
        return
    reasons = explanations(args.explained) if args.explained else {}
    outcomes = _Outcomes(package, changes, reasons, args.state or _STATE, tally)
    try:
        with Runner(settings) as runner:
            cases = package.steered(choose(runner.rows), runner)
            screening = Screening(package, runner, changes, outcomes.attempts, cases)
            runner.preload(screening.cases_left(outcomes.unshown))
            _screen(screening, outcomes, tally, args.seconds_each or math.inf)
    finally:
        outcomes.show_all()


class _Outcomes:
    """Shows each change once, and stores the attempts so that a later run can resume."""

    def __init__(
        self,
        package: Package,
        changes: dict[str, Change],
        reasons: dict[str, tuple[str, str]],
        state: Path,
        tally: Tally,
    ) -> None:
        self._package, self._changes, self._reasons = package, changes, reasons
        self._state, self._tally = state, tally
        self.attempts = {name: Pursuit() for name in changes} | load_attempts(state)
        self.unshown = list(changes)

    @property
    def unexplained(self) -> list[str]:
        return [name for name in self.unshown if name not in self._reasons]

    def show_catches(self) -> None:
        for name in [name for name in self.unshown if self.attempts[name].caught_by]:
            self._show_attempt(name)
            save_attempts(self._state, self.attempts)

    def show_all(self) -> None:
        save_attempts(self._state, self.attempts)
        for name in list(self.unshown):
            self._show_attempt(name)

    def show(self, name: str, outcome: str, detail: str) -> None:
        self._tally.add(outcome, f"{name} {self._changes[name]}: {detail}")
        self.unshown.remove(name)

    def _show_attempt(self, name: str) -> None:
        attempt, reaching = self.attempts[name], self._package.reaching(self._changes[name])
        explained, why = self._reasons.get(name, ("", ""))
        company = f", {len(attempt.shared)} only beside other changes" * bool(attempt.shared)
        passed = (
            f"passed {len(reaching & set(attempt.passed))} of {len(reaching)} cases{company}. {why}".strip()
        )
        self.show(name, attempt.outcome(reaching, explained), attempt.caught_by or passed)


def _screen(screening: Screening, outcomes: _Outcomes, tally: Tally, seconds_each: float) -> None:
    for name in tally.track(list(outcomes.unshown), "changes alone"):
        try:
            screening.try_alone(name)
        except SetupError as error:
            outcomes.show(name, "left-out", str(error))
        outcomes.show_catches()
    deadline = time.monotonic() + seconds_each * max(len(outcomes.unshown), 1)
    for group in screening.groups(list(outcomes.unshown)):
        total = len(screening.cases_left(group))
        with tally.counting(total, f"cases on {len(group)} changes together") as advance:
            for _ in screening.try_together(group):
                advance()
                outcomes.show_catches()
                if time.monotonic() > deadline:
                    return
    for name in outcomes.unexplained:
        with tally.counting(len(outcomes.attempts[name].shared), f"cases on {name} alone") as advance:
            for _ in screening.try_apart(name):
                advance()
                if time.monotonic() > deadline:
                    return
        outcomes.show_catches()


def _settings(args: argparse.Namespace, run: RunInfo) -> Settings:
    """A change is judged against the verdicts of `run`, so it needs the same device and seed."""
    if args.fsdp_device not in (None, "auto", run.device):
        raise SetupError(
            f"--fsdp-device is {args.fsdp_device}, but `reach` ran on {run.device}. "
            f"Run `reach` with --fsdp-device {args.fsdp_device} first."
        )
    return Settings(
        args.fsdp_impl,
        run.device,
        timeout=args.fsdp_timeout,
        seed=run.seed,
        jobs=default_jobs(),
        shrinks=False,
    )


def _sample(args: argparse.Namespace, package: Package) -> dict[str, Change]:
    if args.names and args.sample:
        raise SetupError("--sample has no effect when changes are named. Give one or the other.")
    changes = package.sample(args.fsdp_seed)
    names = args.names or list(changes)[: args.sample or _SAMPLE]
    for unknown in sorted(set(names) - set(changes)):
        raise SetupError(f"There is no change {unknown!r} in {args.package}. `--list` names them.")
    return {name: changes[name] for name in names}
