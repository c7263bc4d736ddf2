"""The GitHub Action's script, run as a job would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / ".github/action/run"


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
    inputs = {
        "IMPLEMENTATION": adapter,
        "DEVICE": "sim",
        "PROFILES": "streams",
        "EXPECTATIONS": "",
        "RUN_ARGUMENTS": "-x",
        "GATE_ARGUMENTS": "--allow-few-devices --backend simccl",
        "REPORT": "a report; $(false)",
        "GITHUB_STEP_SUMMARY": "page.md",
        "FSDP_SIM_DEVICES": str(devices),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    done = subprocess.run([SCRIPT], cwd=tmp_path, env=os.environ | inputs, capture_output=True, text=True)
    assert done.returncode == status and re.search(words, done.stdout), done.stdout + done.stderr
    assert (tmp_path / "page.md").read_text() == (tmp_path / inputs["REPORT"] / "summary.md").read_text()
