"""`fsdp-conformance mutants`."""

import argparse
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fsdp_conformance.authoring.catalog import suite_cases, suite_names
from fsdp_conformance.authoring.description import Case
from fsdp_conformance.commands.arguments import positive_number
from fsdp_conformance.commands.progress import GOOD, progress_bar, show_outcome
from fsdp_conformance.errors import SetupError, nearest
from fsdp_conformance.mutants import mechanical
from fsdp_conformance.mutants.assertions import assertions_of, provoke
from fsdp_conformance.mutants.bench import Bench
from fsdp_conformance.mutants.catalog import Entry, entries
from fsdp_conformance.mutants.chosen import hunt, vet
from fsdp_conformance.mutants.package import Package
from fsdp_conformance.ranks.capacity import default_jobs
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.settings import DEFAULT_TIMEOUT, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="mutants, variants, clauses or suites; 'faults'; 'variants'")
    add("--list", action="store_true", help="describe the selection instead of running it")
    add("--quick", action="store_true", help="a few mutants, and a few variants on one suite each")
    add("--assertions", action="store_true", help="list the assertions that no mutant makes fail")
    add("--fsdp-device", default="auto", metavar="DEVICE", help="as for `run`; device faults need sim")
    add("--fsdp-suite", default="", metavar="NAMES", help="use only these suites, separated by commas")
    add("--fsdp-seed", type=int, default=0, metavar="N", help="seeds the cases and the mechanical sample")
    add(
        "--fsdp-timeout",
        type=positive_number,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="for one case",
    )
    add = parser.add_argument_group("mechanical mutation").add_argument
    add("--mechanical", action="store_true", help="change the engine mechanically instead")
    add("--package", metavar="PACKAGE", help="change this installed package, after `reach PACKAGE`")
    add("--fsdp-impl", metavar="NAME", help="with --package: the adapter that uses it")
    add(
        "--reach",
        type=Path,
        default=Path("reports/latest/reach.json"),
        metavar="FILE",
        help="with --package; report.json of the same run lies beside it",
    )
    add("--sample", type=positive_number, default=100, metavar="N", help="how many changes (default 100)")
    add("--seconds-each", type=positive_number, default=math.inf, metavar="S", help="then leave it undecided")
    add("--state", type=Path, default=Path("reports/latest/mechanical.json"), help="a later run resumes here")


def run(args: argparse.Namespace) -> int:
    mode = _run_mechanical if args.mechanical else _run_assertions if args.assertions else _run_chosen
    if bool(args.package) != bool(args.fsdp_impl):
        raise SetupError("--package and --fsdp-impl go together. Give both.")
    outcomes = _run_package(args) if args.package else mode(args)
    if outcomes:
        print(", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items())))
    # As in a run of the suites, what needs an absent extra is left out; but that alone proves nothing.
    judged = set(outcomes) - {"left-out"}
    return int(bool(outcomes) and not (judged and judged <= set(GOOD)))


def select(names: Sequence[str], quick: bool) -> list[Entry]:
    def keys(entry: Entry) -> set[str]:
        kinds = {"faults", entry.clause, entry.clause.partition(".")[0]} if entry.clause else {"variants"}
        return {entry.name, *kinds}

    known = set().union(*map(keys, entries().values()))
    wanted = {name.strip().lower() for name in names} or known
    for unknown in sorted(wanted - known):
        raise SetupError(f"There is no mutant, variant or clause {unknown!r}. {nearest(unknown, known)}")
    chosen = [entry for entry in entries().values() if keys(entry) & wanted and (entry.quick or not quick)]
    if not chosen:
        raise SetupError("None of these is in the quick selection. Leave out --quick.")
    return chosen


def _run_chosen(args: argparse.Namespace) -> Counter[str]:
    chosen, outcomes = select(args.names, args.quick), Counter[str]()
    if args.list:
        for entry in chosen:
            print(f"{entry.name} [{entry.clause or 'correct variant'}]: {entry.about}")
        return outcomes
    with _bench(args) as (bench, cases), progress_bar() as progress:
        task = progress.add_task("", total=len(chosen))
        for entry in chosen:
            progress.update(task, description=entry.name)
            if entry.clause:
                finding = hunt(bench, entry, cases)
            else:
                own = [case for case in _runnable(cases) if case.suite == entry.hint or not args.quick]
                inner = progress.add_task("  cases", total=len(own))
                finding = vet(bench, entry, own, partial(progress.advance, inner))
                progress.remove_task(inner)
            outcomes[finding.outcome] += 1
            show_outcome(progress, finding.outcome, f"{entry.name}: {finding.detail}")
            progress.advance(task)
    return outcomes


def _run_assertions(args: argparse.Namespace) -> Counter[str]:
    mutants, outcomes = [entry for entry in select(args.names, args.quick) if entry.clause], Counter[str]()
    if args.list:
        suites = _suites(args)
        cases = _runnable([case for case in suite_cases() if case.suite in suites])
        print(*sorted(set().union(*map(assertions_of, cases))), sep="\n")
        return outcomes
    with _bench(args) as (bench, every_case), progress_bar() as progress:
        cases = _runnable(every_case)
        open_ones = set().union(*map(assertions_of, cases))
        for mutant in progress.track(mutants, description="mutants"):
            for assertion, case in provoke(bench, mutant, cases, open_ones):
                outcomes["can-fail"] += 1
                show_outcome(progress, "can-fail", f"{assertion} ({mutant.name}, {case.address.method})")
        for assertion in sorted(open_ones):
            outcomes["unproven"] += 1
            show_outcome(progress, "unproven", str(assertion))
    return outcomes


def _run_mechanical(args: argparse.Namespace) -> Counter[str]:
    changes, outcomes = mechanical.all_changes(), Counter[str]()
    names = args.names or mechanical.sample(math.ceil(min(args.sample, len(changes))), args.fsdp_seed)
    for unknown in sorted(set(names) - set(changes)):
        raise SetupError(f"There is no mechanical change {unknown!r}. `--mechanical --list` names them.")
    if args.list:
        print("\n".join(f"{name} {changes[name]}" for name in names))
        return outcomes
    attempts = mechanical.load_attempts(args.state)
    with _bench(args) as (bench, cases), progress_bar() as progress:
        cases, every_case = _runnable(cases), _runnable(suite_cases())
        for name in progress.track(names, description="changes"):
            attempt = attempts.setdefault(name, mechanical.Attempt())
            if attempt.outcome(name, every_case) == "undecided":
                try:
                    mechanical.pursue(bench, name, attempt, cases, args.seconds_each)
                finally:
                    mechanical.save_attempts(args.state, attempts)
            outcome = attempt.outcome(name, every_case)
            outcomes[outcome] += 1
            detail = attempt.caught_by or mechanical.explanations().get(name, ("", ""))[1]
            show_outcome(
                progress,
                outcome,
                f"{name} {changes[name]}: {detail or f'passed {len(attempt.passed)} cases'}",
            )
    return outcomes


def _run_package(args: argparse.Namespace) -> Counter[str]:
    if not args.reach.exists():
        raise SetupError(
            f"There is no {args.reach}. First run: "
            f"fsdp-conformance reach {args.package} --fsdp-impl {args.fsdp_impl}"
        )
    package, outcomes = (
        Package(args.package.strip(), args.reach, read_report(args.reach.parent)),
        Counter[str](),
    )
    changes = package.sample(args.fsdp_seed)
    names = args.names or list(changes)[: math.ceil(min(args.sample, len(changes)))]
    for unknown in sorted(set(names) - set(changes)):
        raise SetupError(f"There is no change {unknown!r} in {args.package}. `--list` names them.")
    if args.list:
        print("\n".join(f"{name} {changes[name]}" for name in names))
        return outcomes
    attempts, suites = mechanical.load_attempts(args.state), _suites(args)
    run = package.report.run
    settings = Settings(
        args.fsdp_impl,
        run.device,
        timeout=args.fsdp_timeout,
        seed=run.seed,
        jobs=default_jobs(),
        shrinks=False,
    )
    with Runner(settings) as runner, progress_bar() as progress:
        every_case = _runnable(suite_cases())
        for name in progress.track(names, description="changes"):
            attempt, cases = (
                attempts.setdefault(name, mechanical.Attempt()),
                package.cases_for(changes[name], every_case),
            )
            detail = ""
            try:
                if attempt.outcome(name, cases) == "undecided":
                    package.pursue(
                        runner,
                        changes[name],
                        attempt,
                        [c for c in cases if c.suite in suites],
                        args.seconds_each,
                    )
            except SetupError as error:
                detail = str(error)
            finally:
                mechanical.save_attempts(args.state, attempts)
            outcomes[outcome := attempt.outcome(name, cases)] += 1
            detail = detail or attempt.caught_by or f"passed {len(attempt.passed)} of {len(cases)} cases"
            show_outcome(progress, outcome, f"{name} {changes[name]}: {detail}")
    return outcomes


def _runnable(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if not case.lacks]


def _suites(args: argparse.Namespace) -> set[str]:
    suites = set(args.fsdp_suite.lower().replace(",", " ").split() or suite_names())
    for unknown in sorted(suites - set(suite_names())):
        raise SetupError(f"--fsdp-suite: there is no suite {unknown!r}. {nearest(unknown, suite_names())}")
    return suites


@contextmanager
def _bench(args: argparse.Namespace) -> Iterator[tuple[Bench, Sequence[Case]]]:
    suites = _suites(args)
    settings = Settings(
        device=args.fsdp_device, seed=args.fsdp_seed, timeout=args.fsdp_timeout, shrinks=False
    )
    with Runner(settings) as runner, Runner(settings) as unmutated_runner:
        cases = [case for case in suite_cases() if case.suite in suites]  # while the fork server starts
        print(f"{len(cases)} cases, on {runner.machine.device} ({runner.machine.device_reason})", flush=True)
        yield Bench(runner, unmutated_runner), cases
