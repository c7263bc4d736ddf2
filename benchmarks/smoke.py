"""Chooses the cases of `-m smoke` from what mutation runs have found.

    python benchmarks/smoke.py SECONDS FOLDER... > fsdp_conformance/authoring/smoke.txt

Each folder has the `reach.json` and `report.json` of one implementation, and the `mechanical.json` of
`mutants --package` if that has run. Cases are taken by what they add for their time: mutants caught, clauses
and statements. Score the result on a sample with another seed.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.mutants.attempts import load_attempts
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.spec.verdicts import Verdict

WORTH = {"statement": 1, "clause": 10, "mutant": 30}
#: A case that is not the only one to reach a statement may still be the only one to notice its fault.
WORTH_OF_A_REPEAT = 0.3

Item = tuple[str, str]


def read(folders: list[Path]) -> tuple[dict[str, set[Item]], dict[str, list[float]]]:
    offers: dict[str, set[Item]] = defaultdict(set)
    seconds: dict[str, list[float]] = defaultdict(list)
    for folder in folders:
        results = [case for case in read_report(folder).cases if case.verdict is Verdict.PASS]
        for case in results:
            seconds[case.id].append(case.seconds)
            offers[case.id] |= {("clause", clause) for clause in case.clauses}
        reach, passing = json.loads((folder / "reach.json").read_text()), {case.id for case in results}
        for file, statements in reach["files"].items():
            for statement in statements:
                for case_id in passing.intersection(reach["cases"][n] for n in statement["cases"]):
                    offers[case_id].add(("statement", f"{folder} {file}:{statement['line']}"))
        for name, attempt in load_attempts(folder / "mechanical.json").items():
            offers[attempt.caught_by.partition(" ")[0]].add(("mutant", name))
    return offers, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seconds", type=float, help="for all the chosen cases, as those runs timed them")
    parser.add_argument("folders", nargs="+", type=Path)
    options = parser.parse_args()
    offers, seconds = read(options.folders)
    # A generated case that fails is shrunk, which takes long.
    plain = [case.id for case in suite_cases() if case.program is None and not case.extra_module]
    costs = {case_id: mean(seconds[case_id]) + 0.05 for case_id in plain if seconds[case_id]}
    worth = {item: float(WORTH[item[0]]) for items in offers.values() for item in items}
    chosen, left = set(), options.seconds
    while affordable := [case_id for case_id, cost in costs.items() if cost <= left]:
        best = max(
            affordable, key=lambda case_id: sum(map(worth.__getitem__, offers[case_id])) / costs[case_id]
        )
        chosen.add(best)
        left -= costs.pop(best)
        for item in offers[best]:
            worth[item] *= WORTH_OF_A_REPEAT
    print(*sorted(chosen), sep="\n")


if __name__ == "__main__":
    main()
