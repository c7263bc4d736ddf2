"""`fsdp-conformance mutants`."""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fsdp_conformance.authoring.catalog import suite_cases, suite_names
from fsdp_conformance.authoring.description import Case
from fsdp_conformance.authoring.ranking import lowest_strength, smoke
from fsdp_conformance.cli.arguments import matching, positive_number, word
from fsdp_conformance.cli.mutate_package import (
    add_package_arguments,
    given_package_options,
    mutate_package,
)
from fsdp_conformance.cli.progress import Tally, tallying
from fsdp_conformance.mutants.assertions import assertions_of, provoke
from fsdp_conformance.mutants.bench import Bench
from fsdp_conformance.mutants.catalog import Mutant, entries
from fsdp_conformance.mutants.chosen import hunt, vet
from fsdp_conformance.programs.rows import Offer, Rows
from fsdp_conformance.ranks.capacity import default_jobs
from fsdp_conformance.ranks.programs import rows_for
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.spec.errors import SetupError, nearest
from fsdp_conformance.trial.settings import DEFAULT_TIMEOUT, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="mutants, variants, clauses or suites; 'faults'; 'variants'")
    add("--list", action="store_true", help="describe the selection instead of running it")
    add("--quick", action="store_true", help="a few mutants, and a few variants on one suite each")
    add("--assertions", action="store_true", help="list the assertions that no mutant makes fail")
    add("--fsdp-device", type=word, metavar="DEVICE", help="as for `run`; device faults need sim")
    add("--fsdp-suite", default="", metavar="NAMES", help="use only these suites, separated by commas")
    add("--smoke", action="store_true", help="use only the cases of `-m smoke`")
    add("--fsdp-strength", type=int, choices=(1, 2, 3), default=2, help="as for `run`")
    add("--fsdp-seed", type=int, default=0, metavar="N", help="seeds the cases, or with --package the sample")
    add(
        "--fsdp-timeout",
        type=positive_number,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="for one case",
    )
    add_package_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    with tallying() as tally:
        if args.package:
            mutate_package(args, lambda rows: _runnable(_chosen_cases(args, rows)), tally)
        else:
            (_run_assertions if args.assertions else _run_chosen)(args, tally)
    return tally.status


def _check_options(args: argparse.Namespace) -> None:
    if bool(args.package) != bool(args.fsdp_impl):
        raise SetupError("--package and --fsdp-impl go together. Give both.")
    if args.package and (args.quick or args.assertions):
        raise SetupError("--quick and --assertions are about the planted mutants. Drop them or --package.")
    if not args.package and (given := given_package_options(args)):
        raise SetupError(f"{given[0]} has no effect without --package. Leave it out.")


def select(names: Sequence[str], quick: bool) -> list[Mutant]:
    def keys(entry: Mutant) -> set[str]:
        kinds = {"faults", entry.clause, entry.clause.partition(".")[0]} if entry.clause else {"variants"}
        return {entry.name, *kinds}

    named = matching(entries().values(), keys, names, "mutant, variant or clause")
    chosen = [entry for entry in named if entry.quick or not quick]
    if not chosen:
        raise SetupError("None of these is in the quick selection. Leave out --quick.")
    return chosen


def _run_chosen(args: argparse.Namespace, tally: Tally) -> None:
    chosen = select(args.names, args.quick)
    if args.list:
        for entry in chosen:
            print(f"{entry.name} [{entry.clause or 'correct variant'}]: {entry.about}")
        return
    with _bench(args) as (bench, cases):
        for entry in tally.track(chosen, "mutants and variants"):
            if entry.clause:
                finding = hunt(bench, entry, cases)
            else:
                own = [case for case in _runnable(cases) if case.suite == entry.hint or not args.quick]
                with tally.counting(len(own), f"cases on {entry.name}") as advance:
                    finding = vet(bench, entry, own, advance)
            tally.add(finding.outcome, f"{entry.name}: {finding.detail}")


def _run_assertions(args: argparse.Namespace, tally: Tally) -> None:
    mutants = [entry for entry in select(args.names, args.quick) if entry.clause]
    if args.list:
        cases = _runnable(_chosen_cases(args, rows_for(Settings(), Offer())))
        print(*sorted(set().union(*map(assertions_of, cases))), sep="\n")
        return
    with _bench(args) as (bench, every_case):
        cases = _runnable(every_case)
        open_ones = set().union(*map(assertions_of, cases))
        for mutant in tally.track(mutants, "mutants"):
            for assertion, case in provoke(bench, mutant, cases, open_ones):
                tally.add("can-fail", f"{assertion} ({mutant.name}, {case.address.method})")
        for assertion in sorted(open_ones):
            tally.add("unproven", str(assertion))


def _runnable(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if not case.lacks]


def _chosen_cases(args: argparse.Namespace, rows: Rows) -> list[Case]:
    suites = set(args.fsdp_suite.lower().replace(",", " ").split() or suite_names())
    for unknown in sorted(suites - set(suite_names())):
        raise SetupError(f"--fsdp-suite: there is no suite {unknown!r}. {nearest(unknown, suite_names())}")
    quick = smoke(suite_cases(), rows) if args.smoke else None
    return [
        case.fitted(rows)
        for case in suite_cases()
        if case.suite in suites
        and (quick is None or case.id in quick)
        and (lowest_strength(case, rows) or math.inf) <= args.fsdp_strength
    ]


@contextmanager
def _bench(args: argparse.Namespace) -> Iterator[tuple[Bench, Sequence[Case]]]:
    settings = Settings(
        device=args.fsdp_device or "auto",
        seed=args.fsdp_seed,
        timeout=args.fsdp_timeout,
        jobs=default_jobs(),
        shrinks=False,
    )
    with Runner(settings) as runner, Runner(replace(settings, jobs=1)) as unmutated_runner:
        cases = _chosen_cases(args, rows_for(settings, Offer()))  # while the fork server starts
        print(f"{len(cases)} cases, on {runner.machine.device} ({runner.machine.device_reason})", flush=True)
        yield Bench(runner, unmutated_runner), cases
