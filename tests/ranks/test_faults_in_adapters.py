"""An adapter that hangs or dies outside a case's own code."""

from pathlib import Path

import fault_cases
import psutil
import pytest
import stuck_adapters
from inner_runs import wait_until

from fsdp_conformance.authoring.description import describe
from fsdp_conformance.ranks import node
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import Settings

ADAPTERS = Path(__file__).with_name("stuck_adapters.py")


def test_a_hang_in_the_import_ends_the_run_and_shows_where(tmp_path, monkeypatch):
    adapter, reached = tmp_path / "stuck.py", tmp_path / "reached"
    adapter.write_text(f"import time\nopen({str(reached)!r}, 'w')\ntime.sleep(600)")
    monkeypatch.setattr(node, "_IMPORT_ALLOWANCE", 0)
    with Runner(Settings(str(adapter), "cpu", timeout=0.5)) as runner:
        assert wait_until(reached.exists)
        with pytest.raises(SetupError, match=r'(?s)did not finish within.*stuck.py", line 3'):
            runner.machine  # noqa: B018
    assert runner.nodes[0].process.returncode is not None


def test_a_crash_in_the_import_ends_the_run_and_shows_where(tmp_path):
    adapter = tmp_path / "fatal.py"
    adapter.write_text("import ctypes\nctypes.string_at(0)")
    with (
        Runner(Settings(str(adapter), "cpu")) as runner,
        pytest.raises(SetupError, match=r'(?s)Segmentation fault.*fatal.py", line 2'),
    ):
        runner.machine  # noqa: B018


@pytest.mark.parametrize("on", ["One", "All"])
@pytest.mark.parametrize("place", ["Setup", "Close"])
def test_a_hang_in_an_adapters_method(run_case, place, on):
    adapter = f"{ADAPTERS}:Stuck{place}On{on}"
    result = run_case(stuck_adapters.Cases, "test_sharding", adapter, timeout=3.0)
    assert result.verdict == "timeout"
    assert "in hang_if" in next(rank for rank in result.ranks if rank.rank == 1).traceback
    assert run_case(fault_cases.Processes, "test_healthy", adapter).verdict == "pass"


def test_what_an_adapter_sets_up_lasts(run_case):
    results = [run_case(stuck_adapters.Cases, "test_set_up", f"{ADAPTERS}:SetsUp") for _ in range(2)]
    assert [result.verdict for result in results] == ["pass", "pass"]
    assert results[0].ranks[0].output == results[1].ranks[0].output


def test_exit_handlers_that_hang_are_never_run():
    with Runner(Settings(f"{ADAPTERS}:StuckAtExit", "cpu")) as runner:
        assert runner.run(describe(fault_cases.Processes, "test_healthy")).verdict == "pass"
        workers = psutil.Process(runner.nodes[0].process.pid).children()
    assert runner.nodes[0].process.returncode == 0
    assert len(workers) == 2
    assert not any(worker.is_running() for worker in workers)
