"""Runs that are cut short, that share a machine, and that are repeated."""

import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from inner_runs import PYTEST, InnerRun, wait_until

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.trial.settings import Settings

CASES = Path(__file__).with_name("waiting_cases.py")
FATES = ("ctrl_c", "sigterm", "sigkill", "server_killed")


def start_waiting(stack, folders, **environment):
    arguments = (CASES.name, "--fsdp-device=cpu", "--fsdp-report=out", "--fsdp-timeout=600")
    runs = [InnerRun(folder, *PYTEST, *arguments, files=[CASES], **environment) for folder in folders]
    for run in runs:
        stack.callback(run.kill)
    for run in runs:
        run.await_file("waiting")
    return runs


@pytest.fixture(scope="module")
def waiting(tmp_path_factory):
    """A run for each fate, each in the middle of its second case."""
    with ExitStack() as stack:
        yield dict(zip(FATES, start_waiting(stack, map(tmp_path_factory.mktemp, FATES)), strict=True))


def end_cleanly(run, blow):
    assert len(run.processes()) == 4  # pytest, the fork server and two ranks
    assert list((run.folder / "tmp").iterdir())
    blow()
    outcome = run.finish()
    assert wait_until(lambda: not run.processes(), 30)
    assert not list((run.folder / "tmp").iterdir())
    return outcome


@pytest.mark.parametrize(
    ("fate", "number", "cause"),
    [("ctrl_c", signal.SIGINT, "keyboard"), ("sigterm", signal.SIGTERM, "SIGTERM")],
)
def test_an_interrupted_run_leaves_its_report_and_nothing_else(waiting, fate, number, cause):
    run = waiting[fate]
    outcome = end_cleanly(run, lambda: os.killpg(run.process.pid, number))
    assert outcome.status == pytest.ExitCode.INTERRUPTED
    assert outcome.verdicts == {"TestWaiting::test_1_quick": "pass"}
    assert cause in outcome.report["run"]["interrupted"]


def test_a_killed_run_leaves_nothing(waiting):
    run = waiting["sigkill"]
    outcome = end_cleanly(run, lambda: os.killpg(run.process.pid, signal.SIGKILL))
    assert outcome.status == -signal.SIGKILL


def test_a_killed_fork_server_ends_the_run_with_the_results_so_far(waiting):
    run = waiting["server_killed"]
    (server,) = psutil.Process(run.process.pid).children()
    outcome = end_cleanly(run, server.kill)
    assert outcome.status == pytest.ExitCode.INTERRUPTED
    assert list(outcome.verdicts.values()) == ["pass", "error"]
    assert "fork server ended" in outcome.report["run"]["interrupted"]


@pytest.mark.slow
def test_four_runs_at_once(tmp_path):
    with ExitStack() as stack:
        runs = start_waiting(stack, [tmp_path / name for name in "abcd"], TMPDIR=str(tmp_path))
        for run in runs:
            (run.folder / "go-on").touch()
        outcomes = [run.finish() for run in runs]
    assert [(outcome.status, len(outcome.cases)) for outcome in outcomes] == [(0, 3)] * 4
    assert sorted(path.name for path in tmp_path.iterdir()) == list("abcd")


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_ten_runs_give_the_same_verdicts():
    """The `core` profile with ten seeds, shuffled, and every third time beside a busy loop for each core."""
    cases = [case for case in suite_cases() if any(clause.profile == "core" for clause in case.clauses)]
    verdicts = []
    with Runner(Settings()) as runner:
        for seed in range(10):
            runner.settings = replace(runner.settings, seed=seed)
            random.Random(seed).shuffle(cases)
            with ExitStack() as load:
                for _ in range(os.cpu_count() if seed % 3 == 2 else 0):
                    busy = load.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                    load.callback(busy.kill)
                verdicts.append({case.id: runner.run(case).verdict for case in cases})
    assert "pass" in verdicts[0].values()
    assert verdicts == [verdicts[0]] * 10
