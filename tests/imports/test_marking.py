"""Marked code behaves as it did, and its outline changes with exactly the edits that can matter."""

import ast
import inspect
import sys
import traceback
from types import ModuleType

import pytest
import torch

from fsdp_conformance.imports.footprint import UNKNOWN, Footprint, state_on_disk
from fsdp_conformance.imports.marking import mark, marked_file, take_marks
from fsdp_conformance.plugin.changes import RECORD, Record

SOURCE = '''"""A module."""
from __future__ import annotations
from math import floor
SCALE = 2

def double(x, *, by=SCALE):
    """Twice."""
    return x * by

class Engine:
    def fail(self):
        raise ValueError
'''


def outline(text):
    return mark(ast.parse(text), "engine.py")


@pytest.fixture
def engine(tmp_path, monkeypatch):
    (path := tmp_path / "engine.py").write_text(SOURCE)
    monkeypatch.setitem(sys.modules, "marked_engine", module := ModuleType("marked_engine"))
    exec(marked_file(str(path))[1], names := vars(module))
    take_marks()
    return names


def test_docstrings_signatures_and_lines_stay(engine):
    assert (engine["__doc__"], engine["double"].__doc__) == ("A module.", "Twice.")
    assert str(inspect.signature(engine["double"])) == "(x, *, by=2)"
    with pytest.raises(ValueError) as raised:
        engine["Engine"]().fail()
    assert traceback.extract_tb(raised.tb)[-1].line == "raise ValueError"


def test_a_function_is_marked_anew_after_each_taking(engine):
    for _ in range(2):
        assert not take_marks()
        engine["double"](1)
        assert len(take_marks()) == 1


@pytest.mark.slow
def test_the_compiler_traces_through_a_mark(engine):
    def forward(x):
        return torch.utils.checkpoint.checkpoint(engine["double"], x, use_reentrant=False)

    assert torch.compile(forward, backend="eager", fullgraph=True)(torch.ones(1)) == 2
    assert take_marks()


@pytest.mark.parametrize(
    ("edited", "lost_functions", "changes_all"),
    [
        (SOURCE.replace("x * by", "(x\n        * by)  # why"), 0, False),
        (SOURCE + "def helper(): ...\n", 0, False),
        (SOURCE.replace("x * by", "x + by"), 1, False),
        (SOURCE.replace("by=SCALE", "by=3"), 1, False),
        (SOURCE + "def double(x): ...\n", 1, False),
        (SOURCE + "def floor(x): ...\n", 0, True),
        (SOURCE + "    def __len__(self): ...\n", 0, True),
        (SOURCE.replace("SCALE = 2", "SCALE = 3"), 0, True),
    ],
    ids=["layout", "helper", "body", "default", "redefined", "shadows", "override", "constant"],
)
def test_what_an_edit_changes(edited, lost_functions, changes_all):
    before, after = outline(SOURCE), outline(edited)
    assert len(before.functions - after.functions) == lost_functions
    assert (before.top_level != after.top_level) == changes_all


def test_a_record_holds_only_under_its_conditions_and_while_the_libraries_stay(tmp_path):
    (library := tmp_path / "kernels.so").write_text("one")
    record = Record("seed 0", Footprint(files={str(library): state_on_disk(str(library))}))
    record.add("passes", (), is_as_expected=True)
    record.add("fails", (), is_as_expected=False)
    record.write(tmp_path)
    assert Record.still_valid(tmp_path, "seed 0") == record
    assert not Record.still_valid(tmp_path, "seed 1").settled
    library.write_text("other")
    assert Record.still_valid(tmp_path, "seed 0") == Record("seed 0", failed={"fails"})
    (tmp_path / RECORD).write_text("{")
    assert Record.still_valid(tmp_path, "seed 0") == Record("seed 0")


def test_a_case_that_is_known_to_hang_runs_again_after_any_edit(tmp_path):
    (path := tmp_path / "engine.py").write_text(SOURCE)
    record = Record("", Footprint(files={str(path): f"marked {outline(SOURCE).top_level}"}))
    record.add("hangs", {UNKNOWN}, is_as_expected=True)
    record.write(tmp_path)
    assert list(Record.still_valid(tmp_path, "").settled) == ["hangs"]
    path.write_text(SOURCE.replace("x * by", "x + by"))
    assert not Record.still_valid(tmp_path, "").settled
