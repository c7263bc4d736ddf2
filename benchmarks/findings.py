"""How well a report names an unknown fault: one-line changes to an engine, and the findings of each.

python benchmarks/findings.py torch.distributed.fsdp._fully_shard REPORT [--seed 28] [--count 20]
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.authoring.description import Case
from fsdp_conformance.authoring.ranking import smoke
from fsdp_conformance.mutants.bench import breadth_first, load_engine
from fsdp_conformance.mutants.operators import Change, changes_in, named, shuffled
from fsdp_conformance.mutants.reach import source_files
from fsdp_conformance.ranks.capacity import default_jobs
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.causes import findings
from fsdp_conformance.report.evidence import engine_lines
from fsdp_conformance.report.results import CaseResult, Report
from fsdp_conformance.report.standing import BROKEN
from fsdp_conformance.report.storage import read_report, write_reports
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.settings import Settings

#: A change that this many cases do not catch is passed over.
SCREEN = 24


def drawn(package: str, seed: int) -> Iterator[tuple[Change, tuple[str, str]]]:
    root, files = source_files(package)
    sources = {str(file.relative_to(root)): file.read_text(encoding="utf-8") for file in files}
    changes = named(change for name, source in sources.items() for change in changes_in(name, source))
    for change in map(changes.__getitem__, shuffled(changes, seed)):
        yield change, (str(root / change.file), change.apply(sources[change.file]))


def results_of(runner: Runner, cases: Sequence[Case]) -> list[CaseResult]:
    runner.plan(cases)
    return [runner.run(case) for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package")
    parser.add_argument("report", type=Path, help="of a run on the unchanged engine, with smoke's cases")
    parser.add_argument("--seed", type=int, default=28)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--cases", type=int, default=80, help="how many of smoke's, one of each clause first")
    parser.add_argument("--keep", type=Path, help="a folder for each change's reports")
    arguments = parser.parse_args()
    clean: Report = read_report(arguments.report)
    adapter, passed = clean.run.implementation, {c.id for c in clean.cases if c.verdict is Verdict.PASS}
    counts, are_named = [], []
    with Runner(Settings(adapter, clean.run.device, timeout=15, jobs=default_jobs())) as runner:
        usable = smoke(suite_cases(), runner.rows) & passed
        cases = breadth_first(c for c in suite_cases() if c.id in usable and c.suite != "combinations")
        spread = cases[: arguments.cases]
        screen = spread[:: max(len(spread) // SCREEN, 1)]
        for change, file in drawn(arguments.package, arguments.seed):
            try:
                load_engine(runner, adapter, (file,))
            except SetupError:
                continue
            results = results_of(runner, screen)
            if not any(result.verdict in BROKEN for result in results):
                continue
            results += results_of(runner, [case for case in spread if case not in screen])
            found = findings(report := replace(clean, cases=results))
            if arguments.keep:
                write_reports(report, arguments.keep / f"{len(counts)}-{change.function}")
            lines = [line for group in found for line in engine_lines(group.example)]
            counts.append(len(found))
            are_named.append(any(re.search(rf" in {change.function}\b", line) for line in lines))
            print(f"{len(found)} finding(s), {'' if are_named[-1] else 'not '}named: {change}", flush=True)
            if len(counts) == arguments.count:
                break
    print(f"Of {len(counts)}: {counts.count(1)} gave one finding, and {sum(are_named)} named the function.")


if __name__ == "__main__":
    main()
