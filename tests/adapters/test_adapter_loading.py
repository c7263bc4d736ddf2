"""The ways to name an adapter, and one clear message for each way to get it wrong."""

import itertools
import sys

import pytest

from fsdp_conformance import Feature
from fsdp_conformance.adapters.loading import load_adapter
from fsdp_conformance.spec.errors import SetupError

GOOD = """
from fsdp_conformance import *

class Mine(Adapter):
    def shard(self, model, plan, make_optimizer): ...
"""
numbers = itertools.count()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module into the working folder, and returns its name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(source, encoding="utf-8"):
        name = f"sample_adapter_{next(numbers)}"
        (tmp_path / f"{name}.py").write_text(source, encoding)
        return name

    return write


@pytest.mark.parametrize("given", ["torch-fsdp2", " Torch_FSDP2 "])
def test_by_name(given):
    assert load_adapter(given).name == "torch-fsdp2"


@pytest.mark.parametrize("form", ["{}.py", "./{}.py", "{}.py:Mine", "{}:Mine"])
def test_by_file_or_module(write, form):
    assert type(load_adapter(form.format(write(GOOD)))).__name__ == "Mine"


def test_by_entry_point(write, tmp_path):
    record = tmp_path / "vendor-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: vendor\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[fsdp_conformance.adapters]\nacme = {write(GOOD)}:Mine\n")
    sys.path.append(str(tmp_path))
    adapter = load_adapter("acme")
    assert (adapter.name, type(adapter).__name__) == ("acme", "Mine")


def test_an_instance(write):
    name = write(GOOD + "adapter = Mine()\nadapter.name = 'configured'")
    assert load_adapter(f"{name}.py").name == "configured"


def test_a_file_from_windows_with_features_as_words(write):
    name = write((GOOD + "    features = {'No_Sync'}").replace("\n", "\r\n"), "utf-8-sig")
    assert load_adapter(f"{name}.py").features == {Feature.NO_SYNC}


def test_a_file_named_like_the_library_that_it_imports(write, tmp_path):
    (tmp_path / "json.py").write_text(GOOD + "    import json\n    name = json.dumps(1)")
    assert load_adapter(str(tmp_path / "json.py")).name == "1"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("torch-fsdp22", "Did you mean 'torch-fsdp2'"),
        ("absent.py", "There is no file"),
        ("absent_module:Mine", "put its folder on PYTHONPATH"),
        ("fsdp_conformance.adapters.bundled.fsdp2:FSDP2Adaptor", "has no 'FSDP2Adaptor'.*FSDP2Adapter"),
        ("os:getcwd", "Name a subclass or an instance"),
    ],
)
def test_bad_names(write, given, words):
    with pytest.raises(SetupError, match=words):
        load_adapter(given)


BAD_FILES = {
    "syntax": ("class", "SyntaxError.*line 1"),
    "import": ("import absent_library", r"No module named 'absent_library' \(at .*\.py:1\)"),
    "exit": ("raise SystemExit(3)", "SystemExit: 3"),
    "empty": ("", "defines no subclass"),
    "several": (GOOD + "class Other(Mine): ...", r"several adapters \(Mine, Other\)"),
    "no_shard": (GOOD.replace("shard", "wrap"), "Mine has no `shard`"),
    "signature": (GOOD.replace(", plan", ""), r"Define it as shard\(self, model, plan, make_optimizer\)"),
    "constructor": (GOOD + "    def __init__(self, config): ...", r"Mine\(\) failed: TypeError"),
    "feature": (GOOD + "    features = {'cliping'}", "Did you mean 'clipping'"),
    "features": (GOOD + "    features = 'clipping'", "Make it a set"),
    "reduction": (GOOD + "    reduction = 'avg'", "'mean' or 'sum'"),
    "libraries": (GOOD + "    libraries = 'torch'", "Write it like"),
    "hooks": (GOOD + "    device_hooks = DeviceHooks", "must be an instance"),
    "api": (GOOD + "    features = {Feature.FSDP2_API}", "Set `api_modules`"),
}


@pytest.mark.parametrize("flaw", BAD_FILES)
def test_bad_files(write, flaw):
    source, words = BAD_FILES[flaw]
    with pytest.raises(SetupError, match=words) as caught:
        load_adapter(f"{write(source)}.py")
    assert "\n" not in str(caught.value)
