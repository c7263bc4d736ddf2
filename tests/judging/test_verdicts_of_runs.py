"""Whole runs that go wrong early, or that meet a user's own names and habits."""

import shutil
from pathlib import Path

import pytest
from inner_runs import PYTEST, InnerRun, run_pytest

from fsdp_conformance.cli import main
from fsdp_conformance.imports.locations import SUITES

#: It passes `gate --profile tied`.
EARLIER = Path(__file__).parents[1] / "release" / "c57b9a5" / "report.json"
RUN = ("-m", "fsdp_conformance", "run")
ONE_CASE = "suites/test_uneven.py::TestUneven::test_primes_w3"
KILLER = "import os\n\ndef pytest_collection():\n    os.kill(os.getpid(), 9)\n"
TORCHRUN = {"TORCHELASTIC_RUN_ID": "old", "LOCAL_RANK": "1"}
ALL_OF_TORCHRUN = TORCHRUN | {
    "GROUP_RANK": "0",
    "GROUP_WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "1",
}


def with_earlier_report(folder):
    folder.mkdir(parents=True)
    shutil.copy(EARLIER, folder)
    assert gate(folder) == 0
    return folder


def gate(folder):
    return main(["gate", str(folder), "--profile", "tied"])


@pytest.mark.parametrize(
    "command",
    [
        (*RUN, "--no-such-option"),
        (*RUN, "--fsdp-timeout"),
        (*RUN, "--fsdp-timeout=5m"),
        (*RUN, "--fsdp-profile=cor", ONE_CASE),
        (*RUN, "--fsdp-expect=bad.toml"),
        (*RUN, "-k", "nothing_is_named_so", "suites/test_uneven.py"),
        (*RUN, "no/such/path"),
        (*RUN, "-p", "killer"),
        (*RUN, "--fsdp-impl=nobody", "-n1"),
        (*RUN, "--fsdp-report", "out", "--no-such-option"),
        (*PYTEST, "--fsdp-report=out", "--no-such-option"),
        (*PYTEST, "--fsdp-impl=reference", "-p", "killer"),
        (*PYTEST, str(SUITES), "--no-such-option"),
    ],
    ids=lambda command: " ".join(command[1:]).replace(str(SUITES), "cases"),
)
def test_a_failed_run_leaves_no_passing_report_and_loses_none(tmp_path, command):
    folder = with_earlier_report(
        tmp_path / ("out" if "--fsdp-report" in " ".join(command) else "reports/latest")
    )
    (tmp_path / "bad.toml").write_text("format =")
    (tmp_path / "killer.py").write_text(KILLER)
    assert InnerRun(tmp_path, *command).finish().status != 0
    assert (gate(folder), gate(folder / "previous")) == (2, 0)


def test_only_the_folder_of_the_ini_file_is_set_aside(tmp_path):
    named, default = (with_earlier_report(tmp_path / name) for name in ("out", "reports/latest"))
    (tmp_path / "pytest.ini").write_text("[pytest]\nfsdp_report = out\n")
    InnerRun(tmp_path, *RUN, "--no-such-option").finish()
    assert (gate(named), gate(default)) == (2, 0)


@pytest.mark.parametrize("command", [(*RUN, "--help"), PYTEST, (*PYTEST, "--fsdp-device=cpu", "--co")])
def test_a_command_that_runs_no_case_leaves_the_report(tmp_path, command):
    folder = with_earlier_report(tmp_path / "reports" / "latest")
    InnerRun(tmp_path, *command).finish()
    assert gate(folder) == 0


def test_leftovers_of_torchrun_do_not_end_the_run(tmp_path):
    run = InnerRun(tmp_path, *RUN, ONE_CASE, "--fsdp-device=cpu", "--fsdp-report=out", **TORCHRUN).finish()
    assert (run.status, list(run.verdicts.values())) == (0, ["pass"]), run.output
    run = InnerRun(tmp_path, *RUN, ONE_CASE, **ALL_OF_TORCHRUN).finish()
    assert run.status == 2 and "Unset TORCHELASTIC_RUN_ID" in run.output


XFAILS = """
import pytest

from fsdp_conformance import FSDPTest


class Test(FSDPTest):
    def test_called(self):
        pytest.xfail("known")

    @pytest.mark.xfail(raises=(OSError, LookupError))
    def test_marked(self):
        {}["key"]

    @pytest.mark.xfail(raises=OSError)
    def test_marked_for_another(self):
        {}["key"]
"""


def test_xfail_works_on_a_rank(tmp_path):
    (tmp_path / "test_xfails.py").write_text(XFAILS)
    run = run_pytest(tmp_path, "--fsdp-device=cpu")
    assert (
        "1 failed, 2 xfailed" in run.output and "FAILED test_xfails.py::Test::test_marked_for" in run.output
    )


def test_importorskip_in_an_adapter_gives_one_message(tmp_path):
    (tmp_path / "mine.py").write_text("import pytest\n\npytest.importorskip('no_such_engine')\n")
    run = InnerRun(tmp_path, *RUN, ONE_CASE, "--fsdp-impl=mine.py").finish()
    assert run.status != 0 and "no_such_engine" in run.output and "mine.py:3" in run.output
    assert "Traceback" not in run.output


USES_OWN_PACKAGES = """
import reference_impl
import suites

from fsdp_conformance.adapters.bundled.reference import ReferenceAdapter

assert reference_impl.THEIRS and suites.THEIRS


class Mine(ReferenceAdapter):
    pass
"""


@pytest.mark.parametrize("place", [".", "beside_the_adapter"])
def test_a_users_packages_may_have_our_names(tmp_path, place):
    for name in ("suites", "reference_impl"):
        (tmp_path / place / name).mkdir(parents=True)
        (tmp_path / place / name / "__init__.py").write_text("THEIRS = True\n")
    (tmp_path / place / "mine.py").write_text(USES_OWN_PACKAGES)
    preloaded = ("-p", "suites") if place == "." else ()
    run = InnerRun(
        tmp_path, *RUN, ONE_CASE, f"--fsdp-impl={place}/mine.py", "--fsdp-device=cpu", *preloaded
    ).finish()
    assert run.status == 0 and "1 passed" in run.output, run.output
