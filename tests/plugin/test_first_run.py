"""A run without extras ends clean and says what they would add. The gate still demands their cases."""

import re
import subprocess
import sys

import pytest
from inner_runs import run_pytest

from fsdp_conformance.cli import main

HIDE_TRANSFORMERS = "import sys\nsys.modules['transformers'] = None\n"
OPTIONS = ("--fsdp-installed", "--fsdp-device=sim", "--fsdp-report=out")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "conftest.py").write_text(HIDE_TRANSFORMERS)
    return tmp_path


def test_the_summary_names_the_extra_and_the_gate_refuses(project, capsys):
    run = run_pytest(project, *OPTIONS, "-k", "test_export.py and not test_save")
    assert run.status == 0, run.output
    assert "passed as far as installed: export\n" in run.output
    assert re.search(r"extras would add cases: \[models\] \d+ with transformers\n", run.output)
    assert main(["gate", str(project / "out"), "--profile", "export"]) == 1
    assert "test_export.py" in capsys.readouterr().out


def test_a_profile_that_lacks_other_cases_too_is_incomplete(project):
    run = run_pytest(project, *OPTIONS, "-k", "test_offloaded_weights_for_inference or test_from_pretrained")
    assert "\nincomplete: export\n" in run.output
    assert "passed as far as installed" not in run.output


def test_the_command_runs_without_a_warning(project):
    command = [sys.executable, "-m", "fsdp_conformance", "run", "-k", "test_forms_all_gather_w1"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
    assert "warning" not in done.stdout.splitlines()[-1], done.stdout


def test_a_report_folder_that_exists_does_not_decide_where_the_settings_are(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "pytest.ini").write_text("[pytest]\nfsdp_device = cpu\n")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "pytest.ini").write_text("[pytest]\n")
    command = [sys.executable, "-m", "fsdp_conformance", "run", "--co", "--fsdp-report", elsewhere]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert f"rootdir: {project}\n" in done.stdout, done.stdout[:2000] + done.stderr
