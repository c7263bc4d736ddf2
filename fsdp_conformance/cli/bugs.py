"""`fsdp-conformance bugs`."""

import argparse
import math
from dataclasses import replace
from itertools import groupby

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.cli.arguments import matching, positive_number
from fsdp_conformance.cli.progress import tallying
from fsdp_conformance.mutants.bugs import Bug, bugs, hunt_bug
from fsdp_conformance.ranks.capacity import default_jobs
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.trial.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="reports, as pytorch/pytorch#163130 or 163130; or 'batch1'")
    add("--list", action="store_true", help="describe the selection instead of running it")
    add("--seconds-each", type=positive_number, default=math.inf, metavar="S", help="then leave it undecided")
    add("--fsdp-timeout", type=positive_number, default=20.0, metavar="SECONDS", help="for one case")


def run(args: argparse.Namespace) -> int:
    chosen = matching(bugs().values(), _keys, args.names, "report or batch")
    if args.list:
        for bug in chosen:
            print(f"{bug.link} [{'left out' if bug.left_out else bug.release or 'patched'}]: {bug.about}")
        return 0
    settings = Settings(device="sim", timeout=args.fsdp_timeout, jobs=default_jobs(), shrinks=False)
    cases = [case for case in suite_cases() if not case.lacks]
    with (
        tallying() as tally,
        Runner(replace(settings, jobs=1)) as control,
        tally.counting(len(chosen), "bugs") as advance,
    ):
        # Some libraries change torch as they are imported, so each gets a fork server of its own.
        for _, alike in groupby(chosen, lambda bug: bug.adapter.partition("-")[0]):
            with Runner(settings) as runner:
                for bug in alike:
                    finding = hunt_bug(runner, control, bug, cases, args.seconds_each)
                    tally.add(finding.outcome, f"{bug.name}: {finding.detail}")
                    advance()
    return tally.status


def _keys(bug: Bug) -> set[str]:
    return {bug.name.lower(), bug.name.partition("#")[2], f"batch{bug.batch}"}
