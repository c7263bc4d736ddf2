"""This checkout beside an earlier commit: time, busy cores, memory, and any verdict that differs.

    python benchmarks/release.py COMMIT [ADAPTER...] [--keep DIR]

Both run the cases of spec version 1, as whole processes, one after the other. Then this checkout runs
`-m smoke`, and the whole default run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from harness import MEGABYTE, memory_of_tree
from harness_timer import cpu_seconds

CHECKOUT = Path(__file__).resolve().parent.parent
ONE_CASE = "suites/test_uneven.py::TestUneven::test_primes_w3"
#: Reading every process's memory is itself work, so it is done rarely.
SAMPLE_SECONDS = 5


@dataclass
class Run:
    wall: float
    cpu: float
    peak_bytes: int
    verdicts: dict[str, str]

    def __str__(self) -> str:
        busy = self.cpu / self.wall / len(os.sched_getaffinity(0))
        return f"{self.wall:.0f} s, cores {busy:.0%} busy, at most {self.peak_bytes / MEGABYTE:.0f} MB"


def run(source: Path, report: Path, *arguments: str) -> Run:
    command = [sys.executable, "-m", "fsdp_conformance", "run", "-q", "--tb=no", "--fsdp-report", str(report)]
    command += ["-p", "no:cacheprovider", *arguments]
    report.mkdir(parents=True, exist_ok=True)
    wall, cpu, peak = time.perf_counter(), cpu_seconds(), 0
    environment = os.environ | {"PYTHONPATH": str(source)}
    with subprocess.Popen(command, cwd=report, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                process.wait(SAMPLE_SECONDS)
            except subprocess.TimeoutExpired:
                peak = max(peak, memory_of_tree(process.pid))
    wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
    cases = json.loads((report / "report.json").read_text())["cases"]
    return Run(wall, cpu, peak, {case["id"]: case["verdict"] for case in cases})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("adapters", nargs="*", default=["reference"])
    parser.add_argument("--keep", type=Path, help="where to leave the reports")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        earlier, reports = Path(scratch, "source"), (options.keep or Path(scratch)).resolve()
        subprocess.run(["git", "clone", "-q", "--no-checkout", CHECKOUT, earlier], check=True)
        subprocess.run(["git", "checkout", "-q", options.commit], cwd=earlier, check=True)
        sources = {"then": earlier, "now": CHECKOUT}
        # The first round compiles the sources.
        rounds = [[run(s, reports / "one", ONE_CASE).wall for s in sources.values()] for _ in range(6)]
        slow, fast = map(statistics.median, zip(*rounds[1:], strict=True))
        print(f"one case: {slow:.2f} s then, {fast:.2f} s now: {slow / fast:.2f}×", flush=True)
        for adapter in options.adapters:
            chosen = f"--fsdp-impl={adapter}"
            then = run(earlier, reports / "then" / adapter, chosen)
            now = run(CHECKOUT, reports / "now" / adapter, chosen, "--fsdp-spec=1")
            print(f"{adapter}: then {then}; now {now}: {then.wall / now.wall:.2f}×", flush=True)
            for case in sorted(then.verdicts | now.verdicts):
                if then.verdicts.get(case) != now.verdicts.get(case):
                    print(f"  {case}: {then.verdicts.get(case)} then, {now.verdicts.get(case)} now")
            for name, options_of_run in (("smoke", ["-m", "smoke"]), ("default", [])):
                result = run(CHECKOUT, reports / name / adapter, chosen, *options_of_run)
                print(f"{adapter}, {name}: {result}: {result.wall / then.wall:.2f} of then", flush=True)


if __name__ == "__main__":
    main()
