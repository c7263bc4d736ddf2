"""Whole pytest runs: exit status, expectations, selection and pytest-xdist."""

from pathlib import Path

import pytest
from inner_runs import InnerRun, run_pytest, without_compiler

ADAPTERS = Path(__file__).parents[1] / "judging" / "flawed_adapters.py"
CASES = """
from fsdp_conformance import FSDPTest, needs_devices

class TestOwn(FSDPTest):
    def test_good(self):
        self.assertEqual(self.exchange(self.rank), [0, 1])

    def test_bad(self):
        self.assertEqual(self.rank, 0)

    @needs_devices(1)
    def test_device(self):
        self.assertNotEqual(self.device.type, "cpu")
"""
UNRELATED = """
import gc, signal, sys

def test_untouched():
    ours = {name for name in sys.modules if name.startswith("fsdp_conformance.")}
    assert "fsdp_conformance.plugin" in ours
    heavy = ("fsdp_conformance.ranks", "fsdp_conformance.plugin.activation")
    assert not any(name.startswith(heavy) for name in ours)
    assert "torch" not in sys.modules
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not gc.get_freeze_count()
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "test_own.py").write_text(CASES)
    return tmp_path


def expecting(project, *failures):
    entries = [
        f'[[expect]]\ncase = "test_own.py::TestOwn::{name}"\nverdict = "fail"\nreason = "A known flaw."\n'
        for name in failures
    ]
    (project / "known.toml").write_text("\n".join(["format = 1", *entries]))
    (project / "pytest.ini").write_text(
        "[pytest]\nfsdp_device = cpu\nfsdp_expect = known.toml\nfsdp_report = out"
    )
    return project


def test_a_run_without_cases_is_left_alone(tmp_path):
    (tmp_path / "test_unrelated.py").write_text(UNRELATED)
    outcome = run_pytest(tmp_path, "-q")
    assert outcome.status == 0, outcome.output
    assert "fsdp" not in outcome.output.lower()
    assert not (tmp_path / "reports").exists()


def test_an_unexpected_pass_fails(project):
    outcome = run_pytest(expecting(project, "test_bad", "test_good"))
    assert outcome.status == 1
    assert "1 failed, 1 skipped, 1 xfailed" in outcome.output
    assert "unexpected pass" in outcome.output


def test_a_stale_entry_fails_a_full_run(project):
    outcome = run_pytest(expecting(project, "test_bad", "test_baad"))
    assert outcome.status == 1
    assert "1 passed, 1 skipped, 1 xfailed" in outcome.output
    assert "test_baad' matches no case" in outcome.output


def test_an_entry_for_a_deselected_case_is_not_stale(project):
    outcome = run_pytest(expecting(project, "test_bad"), "-k", "good")
    assert outcome.status == 0, outcome.output
    assert outcome.report["run"]["selection"] == ["-k good"]


def test_a_known_failure_runs_and_passes_the_run_also_under_xdist(project):
    outcome = run_pytest(expecting(project, "test_bad"), "-n", "2")
    assert outcome.status == 0, outcome.output
    verdicts = {"TestOwn::test_good": "pass", "TestOwn::test_bad": "fail", "TestOwn::test_device": "not-run"}
    assert outcome.verdicts == verdicts
    assert outcome.cases["TestOwn::test_bad"]["expected_reason"] == "A known flaw."
    assert not outcome.report["run"]["interrupted"]


def test_without_a_compiler_device_cases_do_not_run_and_that_is_no_success(project):
    outcome = run_pytest(project, "-k", "device", "--fsdp-report=out", **without_compiler(project))
    assert outcome.verdicts == {"TestOwn::test_device": "not-run"}
    (device,) = [line for line in outcome.output.splitlines() if line.startswith("fsdp device: cpu")]
    assert "g++" in device
    assert "No case was judged" in outcome.output
    assert outcome.status == 1


def run_installed(folder, *arguments, **options):
    return InnerRun(
        folder, "-m", "fsdp_conformance", "run", "--fsdp-device=cpu", *arguments, **options
    ).finish()


def test_installed_cases_run_from_any_folder_also_under_xdist(project):
    outcome = run_installed(
        project, "--fsdp-suite=uneven", "-k", "one_row", "--fsdp-report=out", "-n2", "-rp"
    )
    assert outcome.status == 0, outcome.output
    ids = sorted(case["id"] for case in outcome.report["cases"])
    assert ids == [f"suites/test_uneven.py::TestUneven::test_one_row_each_w{size}" for size in (2, 3, 4)]
    assert outcome.report["run"]["selection"] == ["--fsdp-suite uneven", "-k one_row"]
    assert "fsdp device: cpu" in outcome.output
    assert f"PASSED {ids[0]}" in outcome.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--fsdp-impl=referense"], "Did you mean 'reference'?"),
        (["--fsdp-impl=referense", "-n", "2"], "Did you mean 'reference'?"),
        (["--fsdp-suite=unevn", "-n", "2"], "Did you mean 'uneven'?"),
        (["--fsdp-impl=flawed_adapters.py:ReturnsTheModel"], "shard returned Stack"),
    ],
    ids=["unknown", "unknown_under_xdist", "selection_under_xdist", "faulty"],
)
def test_a_bad_set_up_stops_the_run_with_one_message(tmp_path, arguments, words):
    outcome = run_installed(tmp_path, "suites/test_uneven.py", *arguments, files=[ADAPTERS])
    assert outcome.status != 0
    assert outcome.output.partition("short test summary")[0].count(words) == 1, outcome.output
    assert "Traceback" not in outcome.output


def test_a_bad_ini_key_stops_a_run_of_own_cases_with_one_message(project):
    (project / "pytest.ini").write_text("[pytest]\nfsdp_timeout = soon")
    outcome = run_pytest(project, "-qq")
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    assert outcome.output.strip() == "ERROR: --fsdp-timeout is 'soon'. Give a positive number of seconds."
