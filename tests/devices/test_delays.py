"""On deferred `sim` a missing wait changes results, as on a GPU, and only injected delays can find it."""

import os
from unittest import mock

import device_cases
import pytest

from fsdp_conformance import cli
from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.authoring.description import describe
from fsdp_conformance.mutants.catalog import entries
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.sim.names import DEFERRED_VARIABLE
from fsdp_conformance.trial.settings import Settings


@pytest.fixture(scope="module")
def deferred():
    with mock.patch.dict(os.environ, {DEFERRED_VARIABLE: "1"}), Runner(Settings(device="sim")) as runner:
        assert "deferred" in runner.machine.device_name
        yield runner


def test_threaded_collectives_follow_each_ranks_stream(deferred):
    deferred.use_adapter("reference")
    result = deferred.run(describe(device_cases.Threads, "test_collectives_follow_each_ranks_stream"))
    assert result.verdict == "pass", result.ranks


@pytest.mark.parametrize(
    ("adapter", "verdict"),
    [("reference", "pass"), (entries()["dropped_prefetch_is_not_awaited"].adapter, "fail")],
)
def test_delays_show_a_race_that_changes_no_result(deferred, adapter, verdict):
    deferred.use_adapter(adapter)
    result = deferred.run(next(case for case in suite_cases() if "step_plain_cut_short" in case.id))
    assert (result.verdict, "weights from after it" in result.message) == (verdict, verdict == "fail")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_delays_catch_every_race_mutant(monkeypatch):
    monkeypatch.setenv(DEFERRED_VARIABLE, "1")
    races = [entry.name for entry in entries().values() if entry.kind == "stream race"]
    assert cli.main(["mutants", *races, "--fsdp-device", "sim"]) == 0
