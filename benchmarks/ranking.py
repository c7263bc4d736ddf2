"""Ranks the cases by what they catch for their time, and finds those that the default run can do without.

    python benchmarks/ranking.py FOLDER... [--caught LOG...]

Each folder has the `reach.json` and `report.json` of one implementation, and the `mechanical.json` of
`mutants --package` if that has run. The first is of `reference`, with every case. Each log is what `mutants`
or `bugs` printed. Score the result on a sample with another seed.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, quantiles

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.authoring.description import Case, grid_values, written_name
from fsdp_conformance.authoring.ranking import TABLE
from fsdp_conformance.mutants.attempts import load_attempts
from fsdp_conformance.mutants.bugs import bugs
from fsdp_conformance.report.expectations import load_expectations
from fsdp_conformance.report.expectations.entry import Entry, Subject
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.spec.features import CORE
from fsdp_conformance.spec.verdicts import Verdict

EXPECTED = Path(__file__).resolve().parent.parent / "reports" / "expected"
#: The default run keeps a case for every item. These say how early it comes.
WORTH = {"statement": 0.2, "compared": 1, "clause": 5, "mutant": 15, "finding": 2, "value": 0.1}
#: A case that is not the only one to reach a statement may still be the only one to notice its fault.
WORTH_OF_A_REPEAT = 0.3
#: What a case costs beside the time on its ranks.
OVERHEAD_SECONDS = 0.03

Item = tuple[str, str]
Offers = dict[str, set[Item]]


def add_runs(offers: Offers, folders: list[Path]) -> None:
    for folder in folders:
        passing = {case.id: case for case in read_report(folder).cases if case.verdict is Verdict.PASS}
        reach = json.loads((folder / "reach.json").read_text())
        for file, statements in reach["files"].items():
            for statement in statements:
                place = f"{folder} {file}:{statement['line']}"
                for case_id in passing.keys() & {reach["cases"][n] for n in statement["cases"]}:
                    # A case that runs a statement notices more of its faults if it compares with the oracle.
                    kinds = ("statement",) if passing[case_id].margin is None else ("statement", "compared")
                    offers[case_id] |= {(kind, place) for kind in kinds}
        for name, attempt in load_attempts(folder / "mechanical.json").items():
            offers[attempt.caught_by.partition(" ")[0]].add(("mutant", name))


def add_catches(offers: Offers, logs: list[Path]) -> None:
    for log in logs:
        for name, case_id in re.findall(r"^caught\W+(\S+): (suites/\S+)", log.read_text(), re.MULTILINE):
            offers[case_id].add(("mutant", name))


def add_findings(offers: Offers, cases: list[Case]) -> None:
    """Each entry of a bundled expectations file, and the cases for bugs in releases of other libraries."""
    for part in (part for bug in bugs().values() if not bug.patch for part in bug.cases):
        for case in (case for case in cases if part in case.address.method):
            offers[case.id].add(("finding", case.id))
    for file in EXPECTED.glob("*.toml"):
        for entry, named in known_faults(file, cases):
            # Where a pass is allowed too, only some of the named cases show the fault.
            is_uncertain = Verdict.PASS in entry.verdicts
            for case_id in named:
                offers[case_id].add(("finding", f"{file}:{entry.line} {case_id * is_uncertain}"))


def add_passing_neighbours(offers: Offers, cases: list[Case]) -> None:
    """A case that an engine is known to fail catches nothing else, so its method needs another."""
    for file in EXPECTED.glob("*.toml"):
        failing = set().union(*(named for _, named in known_faults(file, cases)))
        methods = {method_of(case) for case in cases if case.id in failing}
        for case in cases:
            if method_of(case) in methods and case.id not in failing:
                offers[case.id].add(("value", f"{file} {method_of(case)} {case.world_size > 1}"))


def known_faults(file: Path, cases: list[Case]) -> Iterator[tuple[Entry, set[str]]]:
    """Each entry about hand-written cases, with those that it names."""
    blanks = [CaseResult(c.id, c.suite, [k.id for k in c.clauses], Verdict.FAIL, 0) for c in cases]
    for entry in load_expectations(file).entries:
        is_fault = not {Verdict.PASS, Verdict.UNSUPPORTED}.issuperset(entry.verdicts)
        if is_fault and entry.subject in (Subject.CASE, Subject.CLAUSE):
            yield entry, {blank.id for blank in blanks if entry.distance(blank) is not None}


def method_of(case: Case) -> str:
    return f"{case.address.file} {case.address.class_name} {written_name(case)}"


def add_values(offers: Offers, cases: list[Case], dear: set[str]) -> None:
    """Each value of each axis of a method, on several ranks if it can; each clause at each world size."""
    for case in cases:
        address = case.address
        values = grid_values(
            getattr(getattr(sys.modules[address.module], address.class_name), address.method)
        )
        if address.class_name == "TestYourModel" or any(clause.profile == CORE for clause in case.clauses):
            offers[case.id].add(("value", case.id))  # For many users these are the whole run.
        method = method_of(case)
        axes = {"", *(f"{axis}={value!r}" for axis, value in values.items() if axis != "world_size")}
        if case.id in dear:  # It has to earn its place. Generated programs cross the same values.
            axes = {""}
        shown = axes if case.world_size > 1 else {""}
        offers[case.id] |= {("value", f"{method} {axis} {case.world_size > 1}") for axis in shown}
        offers[case.id] |= {("value", f"{method} {axis}") for axis in axes}
        offers[case.id] |= {("value", f"{clause.id} {case.world_size}") for clause in case.clauses}
        offers[case.id] |= {("clause", clause.id) for clause in case.clauses if case.world_size > 1}


def by_worth(offers: Offers, costs: dict[str, float]) -> list[str]:
    worth = {item: float(WORTH[item[0]]) for items in offers.values() for item in items}
    rates, order = dict.fromkeys(costs, float("inf")), []
    while rates:
        best = max(rates, key=rates.__getitem__)
        rate = sum(map(worth.__getitem__, offers[best])) / costs[best]
        if rate < rates[best]:  # Rates only fall, so the others need not be worked out again.
            rates[best] = rate
            continue
        order.append(best)
        del rates[best]
        for item in offers[best]:
            worth[item] *= WORTH_OF_A_REPEAT
    return order


def dispensable(offers: Offers, costs: dict[str, float]) -> set[str]:
    """The dearest first: each whose items all have another case that stays."""
    holders: dict[Item, int] = defaultdict(int)
    for item in (item for case_id in costs for item in offers[case_id]):
        holders[item] += 1
    dropped = set()
    for case_id in sorted(costs, key=lambda case_id: -costs[case_id]):
        if all(holders[item] > 1 for item in offers[case_id]):
            dropped.add(case_id)
            for item in offers[case_id]:
                holders[item] -= 1
    return dropped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--caught", nargs="+", type=Path, default=[], metavar="LOG")
    options = parser.parse_args()
    runs = [{c.id: c for c in read_report(folder).cases if c.verdict.is_judged} for folder in options.folders]
    cases = [case for case in suite_cases() if case.id in runs[0]]
    offers: Offers = defaultdict(set)
    add_runs(offers, options.folders)
    add_catches(offers, options.caught)
    written = [case for case in cases if case.program is None]
    add_findings(offers, written)
    add_passing_neighbours(offers, written)
    seconds = {case.id: mean(run[case.id].seconds for run in runs if case.id in run) for case in cases}
    costs = {case_id: each + OVERHEAD_SECONDS for case_id, each in seconds.items()}
    limit = quantiles((costs[case.id] for case in written), n=4)[-1]
    # Only where another engine than ours has shown which statements a case adds.
    add_values(offers, written, {name for run in runs[1:] for name in run if costs.get(name, 0) > limit})
    dropped = dispensable(offers, {case.id: costs[case.id] for case in written})
    kept = by_worth(offers, {case_id: cost for case_id, cost in costs.items() if case_id not in dropped})
    declared = {case.id: set(map(str, case.features)) for case in written}
    lines = []
    for case_id in (*kept, *sorted(dropped)):
        # A generated program adapts to the claims, and gradients are read only where they can be.
        needs = (
            set(runs[0][case_id].features) - declared[case_id] - {"full-grads"} if case_id in declared else ()
        )
        strength = "3" if case_id in dropped else "1"
        name = case_id.removeprefix("suites/test_")
        lines.append("\t".join([name, f"{costs[case_id]:.2f}", strength, *sorted(needs)]))
    TABLE.write_text("\n".join(lines) + "\n", encoding="utf-8")
    saved = sum(map(costs.__getitem__, dropped)) / sum(costs[case.id] for case in written)
    print(
        f"{len(dropped)} of {len(written)} hand-written cases, {saved:.0%} of their time, run at strength 3."
    )


if __name__ == "__main__":
    main()
