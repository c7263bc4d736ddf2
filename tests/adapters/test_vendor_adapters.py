"""The bundled adapters without their libraries, the checks of an adapter, and the page that lists them."""

import re
from importlib import import_module, metadata
from pathlib import Path

import pytest
import tomlkit
from packaging.requirements import Requirement

from fsdp_conformance import BEHAVIOURS, Adapter, Feature, RankContext, Sharded
from fsdp_conformance.adapters.checks import check_adapter, check_sharded
from fsdp_conformance.adapters.loading import load_adapter
from fsdp_conformance.adapters.registry import BUNDLED
from fsdp_conformance.report.expectations import load_expectations
from fsdp_conformance.spec.errors import SetupError

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "adapters.md").read_text()
GUIDE = (ROOT / "docs" / "for-vendors.md").read_text()
THIRD_PARTY = [name for name, bundled in BUNDLED.items() if bundled.libraries]


def instance_of(name):
    module, _, attribute = BUNDLED[name].target.partition(":")
    return getattr(import_module(module), attribute)()


class Minimal(Adapter):
    def shard(self, model, plan, make_optimizer): ...


class WithState(Sharded):
    def __init__(self): ...

    def full_state(self): ...


@pytest.mark.parametrize("name", THIRD_PARTY)
def test_a_bundled_adapter_is_sound_pinned_and_documented(name):
    check_adapter(instance_of(name))
    bundled = BUNDLED[name]
    if bundled.source:
        version = bundled.source.rpartition("@")[2]
        assert bundled.source in (ROOT / "tox.ini").read_text()
    else:
        extras = tomlkit.parse((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        pins = dict(pin.split("==") for pin in extras[bundled.extra] if "==" in pin)
        version = pins[instance_of(name).libraries[0]]
        assert set(bundled.libraries.split()) == {Requirement(pin).name for pin in extras[bundled.extra]}
    assert re.search(rf"^\| `{name}` .* {version} \|", (ROOT / "docs" / "field.md").read_text(), re.MULTILINE)


@pytest.mark.parametrize("name", THIRD_PARTY)
def test_its_expectations_load(name):
    assert load_expectations(ROOT / "reports" / "expected" / f"{name}.toml").entries


def test_accelerate_alone_is_not_enough_for_the_trainer(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [name] if name == "accelerate" else [])
    assert not BUNDLED["accelerate-fsdp2"].missing
    assert BUNDLED["transformers-trainer"].missing == ["transformers", "greenlet"]


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda **_: [])
    monkeypatch.setattr(metadata, "version", {"torch": "2.13.0+cpu"}.get)
    with pytest.raises(
        SetupError, match=re.escape("pip install 'fsdp-conformance[simple-fsdp]' torch==2.13.0")
    ):
        load_adapter.__wrapped__("simple-fsdp")


def test_a_library_that_needs_cuda_says_so_on_the_cpu():
    import torch

    with pytest.raises(SetupError, match="--fsdp-device sim"):
        instance_of("fairscale").setup(RankContext(0, 1, 0, torch.device("cpu"), "gloo"))


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"feature": BEHAVIOURS}, "Did you mean 'features'"),
        ({"reducton": "sum"}, "Did you mean 'reduction'"),
        ({"features": {Feature.LIGHTNING}}, "Define `lightning_strategy`"),
        ({"features": {Feature.LIGHTNING_OPTIONS}}, "Claim both"),
    ],
)
def test_a_slip_in_the_adapter_names_the_remedy(members, words):
    with pytest.raises(SetupError, match=words):
        check_adapter(type("Mine", (Minimal,), members)())


def test_members_of_the_vendors_own_are_left_alone():
    adapter = type("Mine", (Minimal,), {"library": "acme", "device": 0, "spawned": False, "names": ()})()
    adapter.features = {"tied"}
    check_adapter(adapter)
    assert adapter.features == {Feature.TIED}


@pytest.mark.parametrize(
    ("sharded", "features", "words"),
    [
        (None, (), "returned NoneType"),
        (Sharded.__new__(Sharded), (), "has no `full_state`"),
        (WithState(), (Feature.CLIPPING,), "claims 'clipping', but WithState has no `clip_grad_norm`"),
        (
            type("Mine", (WithState,), {"backward": lambda self: None})(),
            (),
            r"Define it as backward\(self, loss",
        ),
    ],
    ids=["none", "no_full_state", "no_method", "signature"],
)
def test_a_slip_in_what_shard_returns_names_the_remedy(sharded, features, words):
    adapter = Minimal()
    adapter.features = frozenset(features)
    with pytest.raises(SetupError, match=words):
        check_sharded(adapter, sharded)


def test_the_page_lists_every_feature():
    rows = re.findall(r"^\| (`[^|]+)\|", PAGE.partition("## Features")[2], re.MULTILINE)
    names = [re.findall(r"`([\w-]+)`", row) for row in rows]
    assert sorted(name for row in names for name in row) == sorted(feature.value for feature in Feature)
    assert set(names[0]) == {feature.value for feature in BEHAVIOURS}


@pytest.mark.parametrize("base", [Adapter, Sharded])
def test_the_page_names_every_member(base):
    members = [name for name in vars(base) if not name.startswith("_")]
    assert [name for name in members if not re.search(rf"`(Adapter\.)?{name}\b", PAGE)] == []


def test_the_page_shows_the_example_as_it_is():
    example = ROOT / "examples" / "acme-fsdp"
    assert (example / "acme_fsdp" / "adapter.py").read_text() in GUIDE
    assert re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1] in (example / "pyproject.toml").read_text()
