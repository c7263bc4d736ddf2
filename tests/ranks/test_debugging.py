"""What a vendor reaches for when a case fails: a debugger, coverage, and a report that is short."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import debugged_cases
import pexpect
import pytest
from inner_runs import PYTEST, run_pytest

CASES = Path(debugged_cases.__file__)
OPTIONS = ("--fsdp-device", "cpu", "--fsdp-report", "out")
PROMPT = "(Pdb rank 1) "


def test_a_prompt_in_the_rank_with_the_clock_stopped(tmp_path):
    shutil.copy(CASES, tmp_path)
    words = [*PYTEST, CASES.name, *OPTIONS, "--fsdp-timeout", "3", "--pdb", "-k", "not halves"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    with pexpect.spawn(
        sys.executable, words, cwd=tmp_path, env=environment, timeout=60, encoding="utf-8"
    ) as terminal:
        terminal.expect_exact(PROMPT)
        time.sleep(4)  # Past the limit, while the other rank waits in a collective.
        for command, answer in (("p secret * 2", "82"), ("step", "def halve"), ("continue", "of 2 digits")):
            terminal.sendline(command)
            terminal.expect_exact(answer)
            terminal.expect_exact(PROMPT)
        terminal.sendline("p secret * 2")
        terminal.expect_exact("102")
        terminal.expect_exact(PROMPT)
        terminal.sendline("continue")
        assert terminal.expect_exact([pexpect.EOF, "(Pdb"]) == 0
    cases = json.loads((tmp_path / "out/report.json").read_text())["cases"]
    assert [case["verdict"] for case in cases] == ["pass", "fail"]


@pytest.fixture(scope="module")
def unattended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unattended")
    words = (CASES.name, *OPTIONS, "--cov", ".", "--cov-report", "json")
    return run_pytest(folder, *words, files=[CASES], prefix=("sh", "-c", 'exec "$@" </dev/null', "sh"))


def test_a_breakpoint_with_nobody_there_blames_no_implementation(unattended):
    case = unattended.cases["Cases::test_breakpoint"]
    assert case["verdict"] == "error" and "debugger" in case["message"]


def test_a_rank_that_only_waited_gets_one_line(unattended):
    culprit, other = unattended.cases["Cases::test_raises"]["ranks"]
    assert culprit["rank"] == 1 and "ValueError" in culprit["traceback"]
    assert other["traceback"].startswith("It waited for rank 1") and "\n" not in other["traceback"]


def test_pytest_cov_sees_what_ranks_run(unattended):
    measured = json.loads((unattended.folder / "coverage.json").read_text())["files"][CASES.name]
    lines = CASES.read_text().splitlines()
    executed = "\n".join(lines[number - 1] for number in measured["executed_lines"])
    assert "only a rank gets here" in executed and "nobody gets here" not in executed
