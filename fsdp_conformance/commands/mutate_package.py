"""`fsdp-conformance mutants --package`."""

import argparse
import math
import time
from collections.abc import Sequence

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.commands.progress import Tally
from fsdp_conformance.errors import SetupError
from fsdp_conformance.mutants.mechanical import Attempt, explanations, load_attempts, save_attempts
from fsdp_conformance.mutants.operators import Change
from fsdp_conformance.mutants.package import Package
from fsdp_conformance.mutants.screening import Screening
from fsdp_conformance.ranks.capacity import default_jobs
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.settings import Settings


def mutate_package(args: argparse.Namespace, cases: Sequence[Case], tally: Tally) -> None:
    if not args.reach.exists():
        raise SetupError(
            f"There is no {args.reach}. First run: "
            f"fsdp-conformance reach {args.package} --fsdp-impl {args.fsdp_impl}"
        )
    package = Package(args.package.strip(), args.reach, read_report(args.reach.parent))
    changes = _sample(args, package)
    if args.list:
        print("\n".join(f"{name} {change}" for name, change in changes.items()))
        return
    reasons = explanations(args.explained) if args.explained else {}
    attempts = {name: Attempt() for name in changes} | load_attempts(args.state)
    unshown = list(changes)

    def show(name: str) -> None:
        attempt, reaching = attempts[name], package.reaching(changes[name])
        explained, why = reasons.get(name, ("", ""))
        passed = f"passed {len(reaching & set(attempt.passed))} of {len(reaching)} cases. {why}".strip()
        tally.add(
            attempt.outcome(reaching, explained), f"{name} {changes[name]}: {attempt.caught_by or passed}"
        )
        unshown.remove(name)

    def keep_catches() -> None:
        for name in [name for name in unshown if attempts[name].caught_by]:
            show(name)
            save_attempts(args.state, attempts)

    run = package.report.run
    settings = Settings(
        args.fsdp_impl,
        run.device,
        timeout=args.fsdp_timeout,
        seed=run.seed,
        jobs=default_jobs(),
        shrinks=False,
    )
    try:
        with Runner(settings) as runner:
            screening = Screening(package, runner, changes, attempts, cases)
            runner.machines  # noqa: B018 - a bad adapter is no change's fault
            runner.preload(screening.cases_left(unshown))
            for name in tally.track(changes, "changes alone"):
                try:
                    screening.try_alone(name)
                except SetupError as error:
                    tally.add("left-out", f"{name} {changes[name]}: {error}")
                    unshown.remove(name)
                keep_catches()
            deadline = time.monotonic() + args.seconds_each * max(len(unshown), 1)
            for group in screening.groups(list(unshown)):
                total = len(screening.cases_left(group))
                with tally.counting(total, f"cases on {len(group)} changes together") as advance:
                    for _ in screening.try_together(group):
                        advance()
                        keep_catches()
                        if time.monotonic() > deadline:
                            return
    finally:
        save_attempts(args.state, attempts)
        for name in list(unshown):
            show(name)


def _sample(args: argparse.Namespace, package: Package) -> dict[str, Change]:
    changes = package.sample(args.fsdp_seed)
    names = args.names or list(changes)[: math.ceil(min(args.sample, len(changes)))]
    for unknown in sorted(set(names) - set(changes)):
        raise SetupError(f"There is no change {unknown!r} in {args.package}. `--list` names them.")
    return {name: changes[name] for name in names}
