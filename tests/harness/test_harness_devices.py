"""Choosing a device, and placing more ranks than there are devices."""

from pathlib import Path

import device_cases
import pytest
import torch
from inner_runs import without_compiler

from fsdp_conformance import DeviceHooks, sim
from fsdp_conformance.authoring.description import describe
from fsdp_conformance.devices.choice import choose_device, share_of, works_after_fork
from fsdp_conformance.errors import SetupError
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.settings import Settings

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
    [("Reference", "shared_collectives"), ("Reference", "training"), ("Stock", "training")],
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
