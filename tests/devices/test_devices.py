"""Choosing a device, and placing more ranks than there are devices."""

import fcntl
import os
import re
from dataclasses import replace
from pathlib import Path

import device_cases
import pytest
import torch
from inner_runs import without_compiler

from fsdp_conformance import DeviceHooks, sim
from fsdp_conformance.authoring.description import describe
from fsdp_conformance.devices.choice import choose_device, share_of, works_after_fork
from fsdp_conformance.devices.cuda_history import replay
from fsdp_conformance.plugin.preflight import preflight
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import Settings

ADAPTERS = Path(__file__).with_name("device_adapters.py")


class Acme(DeviceHooks):
    """A type that PyTorch knows, on devices that only these hooks do."""

    def __init__(self, devices):
        super().__init__("xpu")
        self.devices = devices
        self.asked_here = False

    def count(self):
        self.asked_here = True
        return self.devices

    def name(self):
        return "Acme 2"

    def activate(self, index):
        if self.asked_here:
            raise RuntimeError("cannot open the device again in a forked process")
        return torch.device("cpu")


class WithoutKernels(Acme):
    def activate(self, index):
        raise RuntimeError("no kernel image is available")


class Fatal(Acme):
    def count(self):
        os._exit(1)


class Exclusive(Acme):
    def activate(self, index):
        self.lock = open(self.path, "w")  # noqa: SIM115 - held until the process ends
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return torch.device("cpu")


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    for name, value in without_compiler(tmp_path).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("requested", ["auto", "xpu"])
def test_a_vendors_device_is_chosen_without_being_opened(requested):
    hooks = Acme(2)
    choice = choose_device(requested, hooks, print)
    assert (choice.hooks, choice.count, choice.name, hooks.asked_here) == (hooks, 2, "Acme 2", False)


def test_a_device_that_was_opened_rules_out_forking():
    hooks = Acme(2)
    assert works_after_fork(hooks, 0)
    hooks.count()
    assert not works_after_fork(hooks, 0)


def test_auto_falls_back_and_says_how_to_get_more(no_compiler):
    choice = choose_device("auto", Acme(0), print)
    assert choice.hooks.type == "cpu"
    assert "g++" in choice.reason


@pytest.mark.parametrize(
    ("requested", "words"),
    [("sim", "sim is not available"), ("cuda", "finds no such device"), ("cdua", "Did you mean 'cuda'")],
)
def test_a_request_never_falls_back(no_compiler, requested, words):
    if requested == "cuda" and torch.cuda.device_count():
        pytest.skip("this machine has a GPU")
    with pytest.raises(SetupError, match=words):
        choose_device(requested, None, print)


@pytest.mark.parametrize(("hooks", "why"), [(WithoutKernels(2), "no kernel image"), (Fatal(2), "died")])
def test_a_device_that_is_present_but_unusable(no_compiler, hooks, why):
    choice = choose_device("auto", hooks, print)
    assert choice.hooks.type == "cpu" and re.search(f"present but unusable.*{why}", choice.reason)
    with pytest.raises(SetupError, match=f"{why}.*Check the driver"):
        choose_device("xpu", hooks, print)


def test_exclusive_process_mode_is_noticed(tmp_path):
    hooks = Exclusive(2)
    hooks.path = tmp_path / "lock"
    assert choose_device("xpu", hooks, print).is_exclusive
    assert not choose_device("xpu", Acme(2), print).is_exclusive


def test_cudas_history_gives_what_is_live_now_and_at_the_peak():
    def event(action, address, size):
        frames = [{"filename": "engine.py", "line": address, "name": "gather"}]
        return {"action": action, "addr": address, "size": size, "frames": frames}

    events = [
        event("alloc", 1, 8),
        event("alloc", 2, 64),
        event("free_requested", 2, 64),
        event("alloc", 3, 4),
    ]
    assert replay(events, at_peak=True) == [(8, "engine.py:1 in gather"), (64, "engine.py:2 in gather")]
    assert [size for size, _ in replay(events, at_peak=False)] == [8, 4]


@pytest.mark.parametrize(
    ("count", "shares"),
    [(8, [(0, 1), (2, 3), (4, 5)]), (3, [(0,), (1,), (2,)]), (2, [(0,), (1,), (0,)]), (0, [(), (), ()])],
)
def test_devices_are_divided_between_xdist_workers(count, shares):
    assert [share_of(count, (worker, 3)) for worker in range(3)] == shares


@pytest.fixture(scope="module")
def sim_runner():
    if reason := sim.unavailable_reason():
        pytest.skip(reason)
    with Runner(Settings(device="sim")) as runner:
        yield runner


@pytest.fixture
def judge(sim_runner):
    def judge(adapter, method):
        sim_runner.use_adapter(f"{ADAPTERS}:{adapter}")
        return sim_runner.run(describe(device_cases.Cases, f"test_{method}"))

    return judge


@pytest.mark.parametrize(
    ("adapter", "method"),
    [
        ("Reference", "shared_collectives"),
        ("Reference", "what_gloo_lacks"),
        ("Reference", "gloo_stands_in_faithfully"),
        ("Reference", "training"),
        ("Stock", "training"),
    ],
)
def test_ranks_share_a_device(judge, sim_runner, adapter, method):
    result = judge(adapter, method)
    assert result.verdict == "pass", result.ranks
    assert (sim_runner.devices_shared, sim_runner.machine.device_name) == (True, "Acme 1")


@pytest.mark.parametrize(
    ("adapter", "method", "words"),
    [
        ("Reference", "two_devices", "this run has 1"),
        ("Unsharable", "training", "a device for each of 2 ranks"),
    ],
)
def test_too_few_devices(judge, adapter, method, words):
    result = judge(adapter, method)
    assert result.verdict == "not-run"
    assert words in result.message


def test_an_adapter_can_ask_for_new_interpreters(judge):
    result = judge("Spawning", "spawned")
    assert result.verdict == "pass", result.ranks


def test_deterministic_mode_writes_nothing_and_avoids_fused_attention(judge):
    result = judge("Reference", "determinism")
    assert result.verdict == "pass", result.ranks


def test_a_memory_failure_says_where_the_largest_tensors_were_made(judge):
    assert re.search(r"3 x 4,000 bytes: .*device_cases.py:\d+", judge("Reference", "leak").message)


def test_a_fault_of_the_network_is_not_the_implementations(judge):
    assert judge("Reference", "network_fault").verdict == "error"


@pytest.mark.parametrize(
    ("adapter", "verdict"),
    [
        ("BackendThatRaises", "error"),
        ("BackendThatHangs", "error"),
        ("NeverConnects", "error"),
        ("EngineThatHangs", "timeout"),
    ],
)
def test_the_preflight_tells_a_broken_backend_from_a_broken_engine(sim_runner, monkeypatch, adapter, verdict):
    sim_runner.use_adapter(f"{ADAPTERS}:{adapter}")
    sim_runner.machines  # noqa: B018 - loaded with the usual timeout
    monkeypatch.setattr(sim_runner, "settings", replace(sim_runner.settings, timeout=2.0))
    monkeypatch.setattr("fsdp_conformance.ranks.watch._START_SECONDS", 2.0)
    result, fault = preflight(sim_runner)
    assert result.verdict == verdict
    assert ("The set-up is at fault" in fault) == (verdict == "error")


def test_an_exclusive_device_has_one_team_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVICE_LOCKS", str(tmp_path))
    cases = [describe(each, "test_training") for each in (device_cases.Cases, device_cases.Three)]
    with Runner(Settings(f"{ADAPTERS}:OnExclusiveDevices", "sim")) as runner:
        assert runner.machine.is_exclusive
        assert [runner.run(case).verdict for case in cases * 2] == ["pass"] * 4


def test_ranks_that_share_a_device_can_keep_its_backend():
    with Runner(Settings(f"{ADAPTERS}:Reference", "sim", shared_backend="simccl")) as runner:
        result = runner.run(describe(device_cases.Cases, "test_own_backend_on_a_shared_device"))
    assert (result.verdict, result.devices_shared) == ("pass", True), result.ranks


def test_the_reference_engines_order_check_leaves_the_stream_alone(sim_runner):
    sim_runner.use_adapter("reference")
    result = sim_runner.run(describe(device_cases.Reference, "test_the_host_runs_ahead"))
    assert result.verdict == "pass", result.ranks
