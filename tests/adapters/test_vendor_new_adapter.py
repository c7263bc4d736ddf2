"""`fsdp-conformance new-adapter`."""

import sys

import pytest

from fsdp_conformance.adapters.loading import load_adapter
from fsdp_conformance.cli import main


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("name", "file", "class_name"),
    [
        ("my_engine", "my_engine.py", "MyEngineAdapter"),
        (" Acme-FSDP.PY ", "Acme-FSDP.py", "AcmeFSDPAdapter"),
        ("zero3_adapter", "zero3_adapter.py", "Zero3Adapter"),
        ("adapter", "adapter.py", "MyAdapter"),
        ("with space/größe", "with space/größe.py", "GrößeAdapter"),
    ],
)
def test_writes_a_short_adapter_that_loads(tmp_path, name, file, class_name):
    (tmp_path / "with space").mkdir()
    assert main(["new-adapter", name]) == 0
    assert type(load_adapter(str(tmp_path / file))).__name__ == class_name
    text = (tmp_path / file).read_text("utf-8")
    assert len(text.splitlines()) <= 40 and "CHANGE" in text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("", "not a valid adapter name"),
        ("3d", "not a valid adapter name"),
        ("a.b", "not a valid adapter name"),
        ("torch", "Name it torch_adapter"),
        ("absent/my_fsdp", "No such file or directory"),
    ],
)
def test_bad_names_write_nothing(tmp_path, capsys, name, words):
    assert main(["new-adapter", name]) == 2
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_keeps_an_existing_file(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("hours of work")
    assert main(["new-adapter", "mine"]) == 2
    assert "exists already" in capsys.readouterr().err
    assert (tmp_path / "mine.py").read_text() == "hours of work"
