"""The harness's speed beside PyTorch's own test bases, its overhead, and its memory.

    python benchmarks/harness.py [speed] [overhead] [faults] [memory]

Each figure comes from a whole pytest process. PyTorch's bases run a sample of the 100 cases: the time of
their tests is scaled up to 100, and their start-up is counted once.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness_timer import cpu_seconds

HERE = Path(__file__).resolve().parent
OURS = ("--fsdp-impl=torch-fsdp2", "--fsdp-device=cpu")
MEGABYTE = 1e6


@dataclass
class Measurement:
    wall: float
    cpu: float
    #: (wall, CPU) for each test.
    tests: list[tuple[float, float]]
    outcomes: list[str]
    peak_bytes: int

    def scaled_to(self, count: int) -> tuple[float, float]:
        extra = count / len(self.tests) - 1
        wall, cpu = map(sum, zip(*self.tests, strict=True))
        return self.wall + extra * wall, self.cpu + extra * cpu

    @property
    def median_test(self) -> float:
        return statistics.median(wall for wall, _ in self.tests)


def run_pytest(*arguments: str, benchmark: str = "", watch_memory: bool = False) -> Measurement:
    path = os.pathsep.join(filter(None, [str(HERE), os.getenv("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "BENCHMARK": benchmark, "OMP_NUM_THREADS": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "harness_timer", "-p", "no:cacheprovider"]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        wall, cpu, peak = time.perf_counter(), cpu_seconds(), 0
        with subprocess.Popen([*command, *arguments], cwd=folder, env=environment, stdout=log) as process:
            while watch_memory and process.poll() is None:
                peak = max(peak, memory_of_tree(process.pid))
                time.sleep(0.5)
        wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
        if process.returncode > 1:
            sys.exit(Path(folder, "log").read_text())
        timings = json.loads(Path(folder, "timings.json").read_text())
    return Measurement(wall, cpu, timings["seconds"], timings["outcomes"], peak)


def run_cases(base: str, body: str, classes: int, cases: int, *options: str, **how: bool) -> Measurement:
    arguments = (str(HERE / "harness_cases.py"), *(OURS if base == "ours" else ()), *options)
    measurement = run_pytest(*arguments, benchmark=f"{base} {body} {classes} {cases}", **how)
    expected = "failed" if body in ("death", "deadlock") else "passed"
    if measurement.outcomes != [expected] * (classes * cases):
        sys.exit(f"{base} gave {measurement.outcomes} for {body}, so its time means nothing.")
    return measurement


def memory_of_tree(pid: int) -> int:
    """The proportional set size, which counts a page that forks share once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total


def speed() -> None:
    rows = {
        "FSDPTest": run_cases("FSDPTest", "train", 1, 3),
        "ours": run_cases("ours", "train", 10, 10),
        "FSDPTestContinuous": run_cases("FSDPTestContinuous", "train", 2, 10),
        "ours, isolated": run_cases("ours", "train", 10, 10, "--fsdp-isolate"),
    }
    totals = {name: measurement.scaled_to(100) for name, measurement in rows.items()}
    for name, (wall, cpu) in totals.items():
        print(f"100 cases, {name}: {wall:.1f} s wall, {cpu:.1f} s CPU (ran {len(rows[name].tests)})")
    for ours, theirs in (
        ("ours", "FSDPTest"),
        ("ours", "FSDPTestContinuous"),
        ("ours, isolated", "FSDPTest"),
    ):
        wall, cpu = (slow / fast for slow, fast in zip(totals[theirs], totals[ours], strict=True))
        print(f"{ours} against {theirs}: {wall:.1f}× in wall time, {cpu:.1f}× in CPU time")


def overhead() -> None:
    few, many = run_cases("ours", "empty", 1, 10), run_cases("ours", "empty", 10, 201)
    cpu = (many.cpu - few.cpu) / 2000
    print(f"an empty case: {1000 * many.median_test:.1f} ms wall (median), {1000 * cpu:.1f} ms CPU")
    plain = run_cases("unittest", "empty", 10, 201).median_test
    print(f"an empty unittest test, with no ranks: {1000 * plain:.1f} ms wall (median)")
    print(f"the harness's share: {1000 * (many.median_test - plain):.1f} ms wall")
    print(f"a run of 10 empty cases: {few.wall:.1f} s wall, {few.cpu:.1f} s CPU")


def faults() -> None:
    for body in ("death", "deadlock"):
        print(f"{body}: reported after {run_cases('ours', body, 1, 3).median_test:.2f} s")


def memory() -> None:
    for classes in (10, 100):
        peak = run_cases("ours", "train", classes, 10, watch_memory=True).peak_bytes
        print(f"{10 * classes} cases: at most {peak / MEGABYTE:.0f} MB in all processes")


PARTS = {"speed": speed, "overhead": overhead, "faults": faults, "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    for part in parts:
        PARTS[part]()
        print(f"  ({os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f})", flush=True)


if __name__ == "__main__":
    main()
