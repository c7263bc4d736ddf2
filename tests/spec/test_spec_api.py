"""Each public name, method and optional argument of `torch.distributed.fsdp` has a case, or a reason.

This finds what no case uses. That a case sees the effect is shown by the mutants that ignore each option.
"""

import enum
import inspect
from fnmatch import fnmatch
from pathlib import Path

import pytest
import tomlkit
import torch
import torch.distributed.fsdp as theirs
from inner_runs import InnerRun

import reference_impl.fsdp as ours

HERE = Path(__file__).parent
REASONS = tomlkit.parse((HERE / "without_a_case.toml").read_text()).unwrap()
pytestmark = pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the API of torch 2.13")


def optional(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is not p.empty and p.name[0] != "_"]


def items():
    for name in theirs.__all__:
        yield name
        value = getattr(theirs, name)
        if isinstance(value, enum.EnumMeta):
            yield from (f"{name}.{each}" for each in value.__members__ if each[0] != "_")
            continue
        yield from (f"{name}({argument})" for argument in optional(value))
        for member in vars(value) if inspect.isclass(value) else ():
            if member[0] != "_" and inspect.isfunction(method := getattr(value, member)):
                yield f"{name}.{member}"
                yield from (f"{name}.{member}({argument})" for argument in optional(method))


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
    unused = [name for name in items() if name not in used]
    assert [name for name in unused if not any(fnmatch(name, pattern) for pattern in REASONS)] == []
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

    assert [name for name in items() if not is_offered(name)] == []
