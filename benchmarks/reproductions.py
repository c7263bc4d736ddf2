"""For how many of a report's findings `reproduce` writes a script, from the case that the report shows.

python benchmarks/reproductions.py REPORT [--seed 28] [--count 20]
"""

import argparse
import random
from pathlib import Path

from fsdp_conformance.report.causes import findings
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.report.text import one_line
from fsdp_conformance.report.wording import name_to_reproduce
from fsdp_conformance.reproduction.search import Search
from fsdp_conformance.reproduction.subject import find_failure, subject_of
from fsdp_conformance.spec.errors import SetupError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--seed", type=int, default=28)
    parser.add_argument("--count", type=int, default=20)
    arguments = parser.parse_args()
    report = read_report(arguments.report)
    found = findings(report)
    drawn = random.Random(arguments.seed).sample(found, min(arguments.count, len(found)))
    controls = []
    for name in (name_to_reproduce(finding.example) for finding in drawn):
        try:
            script = Search(
                report, subject_of(report, find_failure(report, name), None), lambda _: None
            ).find()
        except SetupError as error:
            print(f"no script: {name}: {one_line(str(error), 300)}", flush=True)
            continue
        controls.append(script.passes_on_reference)
        print(f"{len(script.source.splitlines())} lines, on reference {controls[-1]}: {name}", flush=True)
    print(
        f"Of {len(drawn)} drawn from {len(found)}: {len(controls)} scripts, and "
        f"{controls.count(True)} of them exit 0 with the reference engine."
    )


if __name__ == "__main__":
    main()
