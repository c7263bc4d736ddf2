"""Nothing in the installed release's FSDP1 and FSDP2 is silently ignored by the stand-ins."""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap
from pathlib import Path

import pytest
from torch.distributed import fsdp

from fsdp_conformance.check.rank.layout import CannotFollow
from fsdp_conformance.check.shadow import api, composable, stand_ins

SOURCE = "".join(path.read_text() for path in Path(api.__file__).parent.glob("*.py") if path.name != "api.py")


@pytest.fixture(autouse=True)
def _forget_refusals(monkeypatch):
    monkeypatch.setattr(api, "_refusals", [])


def public_members():
    """Each name, PyTorch's object, and ours."""
    for name, ours in stand_ins.functions().items():
        yield pytest.param(name, getattr(fsdp, name), ours, id=name)
    classes = {
        fsdp.FullyShardedDataParallel: stand_ins.wrapper_members(),
        fsdp.FSDPModule: composable.members(),
    }
    for real, members in classes.items():
        for key in vars(real):
            if key == "__init__" or not key.startswith("_"):
                name = f"{real.__name__}.{key}"
                yield pytest.param(name, getattr(real, key), members[key], id=name)


def names_read_by(function):
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    return {
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }


@pytest.mark.parametrize(("name", "real", "ours"), list(public_members()))
def test_each_name_and_parameter_has_an_effect_or_tunes_or_is_refused(name, real, ours):
    ours = getattr(ours, "__func__", ours)
    if name in api.TUNING:
        assert ours() is None
    elif name in api.REFUSED:
        with pytest.raises(CannotFollow, match=api.REFUSED[name]):
            ours()
    elif isinstance(real, property):
        assert ours.fget.__name__ == real.fget.__name__
    elif "kwargs" in inspect.signature(real).parameters:
        assert {"args", "kwargs"} <= names_read_by(ours)
    else:
        assert hasattr(ours, "stand_in"), f"give {name} its effect, or list it in TUNING or REFUSED"
        used = names_read_by(ours.stand_in)
        if name.endswith("__init__"):
            used |= set(re.findall(r"options\.(\w+)", SOURCE))
        tuning = {key for key in inspect.signature(real).parameters if f"{name}({key})" in api.TUNING}
        assert set(inspect.signature(real).parameters) - tuning <= used & ours.taken


def policies():
    exported = (getattr(fsdp, name) for name in fsdp.__all__)
    return [each for each in exported if dataclasses.is_dataclass(each) or isinstance(each, enum.EnumMeta)]


@pytest.mark.parametrize("kind", policies())
def test_each_field_of_a_policy_has_an_effect_or_tunes(kind):
    is_enum = isinstance(kind, enum.EnumMeta)
    names = set(kind.__members__) if is_enum else {field.name for field in dataclasses.fields(kind)}
    tuning = {name for name in names if f"{kind.__name__}.{name}" in api.TUNING}
    assert names - tuning <= set(api.FOLLOWED.get(kind.__name__, ()))
    if not is_enum:
        assert [name for name in names - tuning if not re.search(rf"\.{name}(_names)?\b", SOURCE)] == []


class Newer:
    """A release that has added a parameter, a method and a property."""

    def scale(self, factor, rounding="nearest"): ...

    def quantise(self): ...

    @staticmethod
    def compress(): ...

    @property
    def buckets(self): ...


class Ours:
    def scale(self, factor):
        return factor


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda held: held.scale(2, rounding="stochastic"), r"Newer.scale\(rounding\)"),
        (lambda held: held.scale(2, "stochastic"), r"Newer.scale\(rounding\)"),
        (lambda held: held.quantise(), "Newer.quantise"),
        (lambda held: type(held).compress(), "Newer.compress"),
        (lambda held: held.buckets, "Newer.buckets"),
    ],
)
def test_what_a_newer_release_adds_is_refused_only_when_it_is_used(use, name):
    held = type("Held", (), api.held_members(Newer, Ours))()
    assert held.scale(2) == 2
    assert not api.first_refusal()
    with pytest.raises(CannotFollow, match=name):
        use(held)
    assert re.search(name, api.first_refusal())


def test_a_field_that_a_newer_release_adds_is_refused_only_when_it_is_set():
    newer = dataclasses.make_dataclass("CPUOffload", [("offload_params", bool, False), ("bits", int, 32)])
    newer.__module__ = "torch.distributed.fsdp.api"
    api.check_fields(newer(offload_params=True))
    with pytest.raises(CannotFollow, match=r"CPUOffload\.bits"):
        api.check_fields(newer(bits=8))


def test_private_stand_ins_take_all_of_the_releases_parameters():
    held = {key: each for key, each in composable.members().items() if hasattr(each, "taken")}
    theirs = {key: set(inspect.signature(getattr(fsdp.FSDPModule, key)).parameters) for key in held}
    assert [key for key, each in held.items() if not theirs[key] <= each.taken] == []
