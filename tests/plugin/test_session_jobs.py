"""Several cases at once: they overlap, keep their order, and never meet on a real device."""

from dataclasses import replace

import pytest
from inner_runs import run_pytest

from fsdp_conformance.authoring.description import describe
from fsdp_conformance.plugin.preflight import AdapterCheck
from fsdp_conformance.ranks import capacity
from fsdp_conformance.ranks.inbox import Inbox
from fsdp_conformance.ranks.pool import Pool
from fsdp_conformance.trial.settings import Settings

OVERLAPPING = """
import time
from pathlib import Path

import pytest

from fsdp_conformance import FSDPTest


class Test(FSDPTest):
    def test_a_waits_for_c(self):
        while not Path("c").exists():
            time.sleep(0.05)

    def test_b_fails(self):
        assert self.rank == 0

    def test_c(self):
        Path("c").touch()

    @pytest.mark.skip
    def test_d_is_never_started(self):
        Path("d").touch()
"""


def test_cases_overlap_and_are_reported_in_order(tmp_path):
    (tmp_path / "test_overlap.py").write_text(OVERLAPPING)
    run = run_pytest(tmp_path, "test_overlap.py", "--fsdp-jobs=2", "--fsdp-device=cpu", "--fsdp-report=out")
    assert list(run.verdicts.values()) == ["pass", "fail", "pass", "not-run"], run.output
    assert list(run.verdicts) == sorted(run.verdicts) and not (tmp_path / "d").exists()


class SilentNode:
    connection, host = None, "127.0.0.1"

    def send(self, message):
        pass


@pytest.fixture
def lend(cpu_runner):
    """Lends teams on a machine with four real devices, and gives the indices of their devices."""
    nodes = [SilentNode()]
    machines = [replace(cpu_runner.machine, device="cuda", devices=(0, 1, 2, 3))]
    pool = Pool(nodes, Inbox(nodes), jobs=4)

    def lend(world_size, **changes):
        case = replace(describe(AdapterCheck, "test_adapter"), world_size=world_size, **changes)
        team = pool.lend(case, machines, Settings())
        return team and [config.device_index for _, config in team.members.values()]

    return lend


def test_running_cases_get_different_devices(lend):
    assert [lend(2), lend(3), lend(1), lend(1), lend(1)] == [[0, 1], None, [2], [3], None]


def test_a_world_larger_than_the_machine_has_it_alone(lend):
    assert [lend(6), lend(1)] == [[0, 1, 2, 3, 0, 1], None]


def test_a_case_that_asks_for_several_devices_runs_alone(lend):
    assert [lend(1, min_devices=2), lend(1)] == [[0], None]


@pytest.mark.parametrize(("quota", "gigabytes", "jobs"), [("max", 64, 9), (400_000, 64, 3), ("max", 3, 2)])
def test_the_default_keeps_to_a_containers_limits(tmp_path, monkeypatch, quota, gigabytes, jobs):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    (tmp_path / "memory.max").write_text(f"{gigabytes * 2**30}\n")
    host = capacity.psutil.virtual_memory()._replace(available=2**40)
    monkeypatch.setattr(capacity, "_CGROUP", tmp_path)
    monkeypatch.setattr(capacity.os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(capacity.psutil, "virtual_memory", lambda: host)
    assert capacity.default_jobs() == jobs


def test_idle_ranks_are_bounded_by_the_devices_and_not_by_the_cores(cpu_runner):
    nodes = [SilentNode()]
    machines = [replace(cpu_runner.machine, device="cuda", devices=(0,))]
    pool, teams = Pool(nodes, Inbox(nodes), jobs=16), []
    for world_size in (6, 4, 3, 6):
        case = replace(describe(AdapterCheck, "test_adapter"), world_size=world_size)
        teams.append(pool.lend(case, machines, Settings()))
        pool.take_back(teams[-1], keep=True)
    assert teams[-1] is not teams[0]
