"""On deferred `sim` a missing wait changes results, as on a GPU, and only injected delays can find it."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import device_cases
import pytest

from fsdp_conformance import Program, cli
from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.authoring.description import describe
from fsdp_conformance.mutants.catalog import entries
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.sim.names import DEFERRED_VARIABLE, DEVICE_COUNT_VARIABLE
from fsdp_conformance.trial.settings import Settings


@pytest.fixture(scope="module")
def deferred():
    with mock.patch.dict(os.environ, {DEFERRED_VARIABLE: "1"}), Runner(Settings(device="sim")) as runner:
        assert "deferred" in runner.machine.device_name
        yield runner


@pytest.mark.parametrize("name", ["test_hours_pass_in_their_order", "test_queued_work_is_not_held_memory"])
def test_a_sleep_holds_its_stream_until_everything_waits(deferred, name):
    deferred.use_adapter("reference")
    result = deferred.run(describe(device_cases.Sleeps, name))
    assert result.verdict == "pass", result.message


def test_threaded_collectives_follow_each_ranks_stream(deferred):
    deferred.use_adapter("reference")
    result = deferred.run(describe(device_cases.Threads, "test_collectives_follow_each_ranks_stream"))
    assert result.verdict == "pass", result.ranks


@pytest.mark.parametrize("is_compute_busy", [False, True])
@pytest.mark.parametrize(
    ("adapter", "verdict"),
    [("reference", "pass"), (entries()["dropped_prefetch_is_not_awaited"].adapter, "fail")],
)
def test_delays_show_a_race_that_changes_no_result(deferred, adapter, verdict, is_compute_busy):
    deferred.use_adapter(adapter)
    case = next(case for case in suite_cases() if "step_plain_cut_short" in case.id)
    if is_compute_busy:
        case = describe(device_cases.Prefetches, "test_compute_is_busy_before_the_step")
    result = deferred.run(case)
    assert (result.verdict, "weights from after it" in result.message) == (verdict, verdict == "fail")


@pytest.mark.parametrize(
    "program", ["start=meta", "microbatches=synced recompute=selective unused=first_microbatch"]
)
def test_a_generated_program_passes_under_delays(deferred, program):
    deferred.use_adapter("reference")
    case = next(case for case in suite_cases() if case.id.endswith("test_as_given"))
    result = deferred.run(replace(case, program=Program.parse(program)))
    assert result.verdict == "pass", result.message


def test_one_device_proves_nothing_about_the_races_of_two_ranks(monkeypatch, tmp_path, capsys):
    """The run and the gate of a GPU runner, and then the checker, which sees what they cannot."""
    monkeypatch.setenv(DEFERRED_VARIABLE, "1")
    monkeypatch.setenv(DEVICE_COUNT_VARIABLE, "1")
    command = [sys.executable, "-m", "fsdp_conformance"]
    options = ["--fsdp-profile", "streams", "--fsdp-report", str(tmp_path)]
    assert subprocess.run([*command, "run", "--fsdp-device", "sim", *options], cwd=tmp_path).returncode == 0
    cases = read_report(tmp_path).cases
    assert {(case.world_size > 1, str(case.verdict)) for case in cases} == {
        (False, "pass"),
        (True, "not-run"),
    }
    gate = ["gate", str(tmp_path), "--profile", "streams", "--device", "sim"]
    assert (cli.main(gate) != 0, cli.main([*gate, "--allow-few-devices"])) == (True, 0)
    assert "for which 4 devices would be enough" in capsys.readouterr().out

    broken = ["--fsdp-impl", "fsdp_conformance.mutants:reductions_are_never_awaited", "-x"]
    monkeypatch.delenv(DEFERRED_VARIABLE)
    assert subprocess.run([*command, "races", *broken, *options], cwd=tmp_path).returncode == 1


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_delays_catch_every_race_mutant(monkeypatch):
    monkeypatch.setenv(DEFERRED_VARIABLE, "1")
    races = [entry.name for entry in entries().values() if entry.kind == "stream race"]
    assert cli.main(["mutants", *races, "--fsdp-device", "sim"]) == 0
