"""How the cost of a report grows from the usual 700 cases to ten times as many.

Run: python benchmarks/report_scale.py. The browser rows need chromium on PATH and playwright.
"""

import importlib.util
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fsdp_conformance.report.gate import Demands, decide
from fsdp_conformance.report.render.terminal import table
from fsdp_conformance.report.results import CaseResult, ClauseInfo, MemoryChart, RankReport, Report, RunInfo
from fsdp_conformance.report.storage import read_report, write_reports
from fsdp_conformance.spec.clause import Level
from fsdp_conformance.spec.verdicts import Verdict

USUAL_CASES = 700
REPEATS = 3

# Each search is timed until the browser has laid the page out again.
SLOWEST_SEARCH = """() => Math.max(...["t", "test_1", "test_17", "mismatch", ""].map((words) => {
  const start = performance.now(), box = document.getElementById("search");
  box.value = words;
  box.dispatchEvent(new Event("input", {bubbles: true}));
  document.body.offsetHeight;
  return performance.now() - start;
}))"""


def synthetic_report(size: int) -> Report:
    """`size` cases, five to a clause. One in ten fails, with four tracebacks and a chart."""
    clauses = [
        ClauseInfo(f"rule.{n}", "A rule. " * 12, "A reason.", Level.MUST, "core") for n in range(size // 5)
    ]
    cases = []
    for n in range(size):
        name = f"suites/test_area{n % 26}.py::TestArea::test_{n}"
        case = CaseResult(
            name, f"area{n % 26}", [clauses[n // 5].id], Verdict.PASS, 0.1, repeat=f"run {name}"
        )
        if n % 10 == 0:
            frames = '  File "engine.py", line 1, in step\n    self.reduce()\n' * 20
            case.verdict, case.message = Verdict.FAIL, "mismatch"
            case.ranks = [RankReport(rank, "raised", f"{frames}Error on {rank}") for rank in range(4)]
            case.chart = MemoryChart("memory", list(map(str, range(20))), list(range(20)), bound=10)
        cases.append(case)
    run = RunInfo("synthetic", "1", [], {}, "1", "cpu", "cpu", "", "", 0, "gloo", 0, "2026-01-01T00:00:00Z")
    return Report(run, cases, clauses, {case.id: case.clauses for case in cases})


def cpu_milliseconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return min(times) * 1000


def browser_milliseconds(path: Path) -> dict[str, float]:
    chromium = shutil.which("chromium")
    if chromium is None or importlib.util.find_spec("playwright") is None:
        return {}
    from playwright.sync_api import sync_playwright

    loads, searches = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        for _ in range(REPEATS):
            page.goto(path.as_uri())
            loads.append(page.evaluate("performance.getEntriesByType('navigation')[0].domComplete"))
            searches.append(page.evaluate(SLOWEST_SEARCH))
    return {"open in chromium, ms": min(loads), "slowest search, ms": min(searches)}


def measure(size: int) -> dict[str, float]:
    report = synthetic_report(size)
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "report.html"
        return {
            "write all formats, CPU ms": cpu_milliseconds(lambda: write_reports(report, folder)),
            "read and gate, CPU ms": cpu_milliseconds(lambda: decide(read_report(folder), Demands())),
            "report.html, KiB": page.stat().st_size / 1024,
            **browser_milliseconds(page),
        }


def main() -> None:
    usual, large = measure(USUAL_CASES), measure(10 * USUAL_CASES)
    rows = [
        [name, f"{usual[name]:.0f}", f"{large[name]:.0f}", f"{large[name] / usual[name]:.1f}"]
        for name in usual
    ]
    print(
        *table([["cases", str(USUAL_CASES), str(10 * USUAL_CASES), "ratio"], *rows], numeric=True), sep="\n"
    )


if __name__ == "__main__":
    main()
