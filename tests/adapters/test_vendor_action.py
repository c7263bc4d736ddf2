"""The GitHub Action's script, run as a job would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fsdp_conformance.report.storage import read_report

SCRIPT = Path(__file__).parents[2] / ".github/action/run"
REPORT = "a report; $(false)"


def job(folder, **inputs):
    usual = {
        "IMPLEMENTATION": "reference",
        "DEVICE": "sim",
        "PROFILES": "streams",
        "EXPECTATIONS": "",
        "RUN_ARGUMENTS": "-x",
        "GATE_ARGUMENTS": "--allow-few-devices --backend simccl",
        "SHARD": "",
        "REPORT": REPORT,
        "GITHUB_STEP_SUMMARY": "page.md",
        "GITHUB_OUTPUT": "outputs",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    return subprocess.run(
        [SCRIPT], cwd=folder, env=os.environ | usual | inputs, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("adapter", "devices", "status", "words"),
    [
        ("reference", 1, 0, "::notice title=.*no data has passed"),
        pytest.param("reference", 2, 0, "::notice title=.*at world sizes 1, 2", marks=pytest.mark.slow),
        pytest.param("reference", 4, 0, "::notice title=.*at world sizes 1, 2, 4", marks=pytest.mark.slow),
        pytest.param("reference", 8, 0, "::notice title=.*at world sizes 1, 2, 4", marks=pytest.mark.slow),
        ("fsdp_conformance.mutants:reductions_are_never_awaited", 2, 1, "::error title=.*race"),
    ],
)
def test_a_job(tmp_path, adapter, devices, status, words):
    done = job(tmp_path, IMPLEMENTATION=adapter, FSDP_SIM_DEVICES=str(devices))
    assert done.returncode == status and re.search(words, done.stdout), done.stdout + done.stderr
    assert (tmp_path / "page.md").read_text() == (tmp_path / REPORT / "summary.md").read_text()


def test_a_matrix_of_shards_passes_the_gate_only_together(tmp_path):
    for part, status in ((1, 1), (2, 0)):
        ran = job(tmp_path, PROFILES="clipping", SHARD=f"{part}/2", REPORT=f"{REPORT}/{part}")
        assert ran.returncode == 0, ran.stdout + ran.stderr
        gated = job(tmp_path, PROFILES="clipping", SHARD="gate")
        assert gated.returncode == status, gated.stdout + gated.stderr
    assert (tmp_path / "outputs").read_text() == "suffix=-shard-1-2\nsuffix=-shard-2-2\n"
    first, second = ({case.id for case in read_report(tmp_path / REPORT / part).cases} for part in "12")
    assert first and second and first.isdisjoint(second)
