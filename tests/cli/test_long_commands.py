"""Long commands say how long they will take, and keep what they have found when they are interrupted."""

import json
import re
import signal
from pathlib import Path

from inner_runs import InnerRun, wait_until

from fsdp_conformance.report import pace

COMMAND = ("-m", "fsdp_conformance")


def interrupt(run, sign, number=signal.SIGTERM):
    assert wait_until(lambda: re.search(sign, run.output) or run.process.poll() is not None), run.output
    run.process.send_signal(number)
    outcome = run.finish()
    assert wait_until(lambda: not run.processes(), 10)
    return outcome


def test_the_time_left_follows_the_count_or_the_clock(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(pace.time, "monotonic", lambda: clock[0])
    counted, timed = pace.Pace(50, "cases"), pace.Pace(None, "programs", most_seconds=100)
    assert counted.line_if_due(5) == ""
    clock[0] = 60.0
    assert counted.line_if_due(10) == "10 of 50 cases, about 4 min left"
    assert counted.line_if_due(11) == ""
    assert timed.line_if_due(7) == "7 programs, about 40 s left"


def test_mutants_sum_up_what_was_judged(tmp_path):
    outcome = interrupt(InnerRun(tmp_path, *COMMAND, "mutants", "parity"), "caught ")
    assert outcome.status == 130
    assert re.search(r"^\d+ caught, until it was interrupted$", outcome.output, re.MULTILINE), outcome.output


SCRIPT = Path(__file__).parents[1] / "check" / "training.py"
INTERRUPTED_BETWEEN_THE_RUNS = """
import signal, sys
from fsdp_conformance.cli import main
from fsdp_conformance.cli import check

def say(line):
    if line.startswith("running it again"):
        signal.raise_signal(signal.SIGTERM)

check._say = say
sys.exit(main())
"""


def verdicts_of_interrupted(outcome):
    assert outcome.status == 130 and "It was interrupted" in outcome.output, outcome.output
    cases = json.loads((outcome.folder / "reports/check/report.json").read_text())["cases"]
    return {case["id"]: case["verdict"] for case in cases}


def test_check_reports_what_it_had_found(tmp_path):
    run = InnerRun(tmp_path, *COMMAND, "check", SCRIPT, "fsdp1", "same-batches", "stalls")
    verdicts = verdicts_of_interrupted(
        interrupt(run, r"step 4 of 8 watched closely, about \d+ s left", signal.SIGINT)
    )
    assert verdicts["script::batches"] == "fail" and "pass" not in verdicts.values()


def test_check_reports_when_it_is_interrupted_between_its_two_runs(tmp_path):
    run = InnerRun(tmp_path, "-c", INTERRUPTED_BETWEEN_THE_RUNS, "check", SCRIPT, "fsdp1", "same-batches")
    verdicts = verdicts_of_interrupted(run.finish())
    assert verdicts["script::batches"] == "fail" and verdicts["script::gradients"] != "pass"
