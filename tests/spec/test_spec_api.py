"""Each public name, method and optional argument of `torch.distributed.fsdp` has a case, or a reason.

This finds what no case uses. That a case sees the effect is shown by the mutants that ignore each option.
"""

import inspect
from fnmatch import fnmatch
from pathlib import Path

import pytest
import tomlkit
import torch
import torch.distributed.fsdp
from inner_runs import InnerRun

import reference_impl as ours
from fsdp_conformance.adapters.public_api import public_api, undescribed_api
from fsdp_conformance.spec.releases import NEWEST_TORCH

HERE = Path(__file__).parent
REASONS = tomlkit.parse((HERE / "without_a_case.toml").read_text()).unwrap()
#: They wrap operators of PyTorch's own, and work with any engine.
KERNELS = "*_with_native_copy"


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_item_has_a_case_or_a_reason(tmp_path):
    options = (f"--fsdp-impl={HERE / 'api_recorder.py'}", "--fsdp-strength=1", "--fsdp-device=sim")
    profiles = "--fsdp-profile=fsdp1-api,fsdp2-api,combinations"
    run = InnerRun(
        tmp_path, "-m", "fsdp_conformance", "run", *options, profiles, API_USES=str(tmp_path / "uses")
    )
    try:
        assert run.process.wait() == 0, run.output
    finally:
        run.kill()
    used = set((tmp_path / "uses").read_text().split())
    unused = [name for name in public_api() if name not in used]
    assert [name for name in unused if not any(fnmatch(name, pattern) for pattern in REASONS)] == []
    if torch.__version__.startswith(f"{NEWEST_TORCH}."):
        assert [pattern for pattern in REASONS if not any(fnmatch(name, pattern) for name in unused)] == []


def test_the_reference_engine_offers_every_item():
    def is_offered(name):
        path, _, argument = name.rstrip(")").partition("(")
        value = ours
        for part in path.split("."):
            value = getattr(value, part, None)
        if value is None or not argument:
            return value is not None
        parameters = inspect.signature(value).parameters
        return argument in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    assert [name for name in public_api() if not (is_offered(name) or fnmatch(name, KERNELS))] == []


def test_the_installed_api_is_described():
    remedy = "Give each a case or a reason, then add it to adapters/described_api.txt."
    assert undescribed_api() == [], remedy


def test_what_a_newer_release_adds_is_listed(monkeypatch):
    def set_compression(self, bits=8): ...

    monkeypatch.setattr(torch.distributed.fsdp.FSDPModule, "set_compression", set_compression, raising=False)
    added = ["FSDPModule.set_compression", "FSDPModule.set_compression(bits)"]
    assert [name for name in undescribed_api() if "compression" in name] == added
