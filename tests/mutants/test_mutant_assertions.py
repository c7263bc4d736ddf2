"""Every assertion of the suites is found, and only its own failure proves it."""

import ast
import runpy
import traceback
from pathlib import Path

import pytest

from fsdp_conformance import Verdict, cli
from fsdp_conformance.authoring.catalog import suite_cases, suite_names
from fsdp_conformance.cli import mutants as command
from fsdp_conformance.mutants import assertions
from fsdp_conformance.mutants.catalog import entries
from fsdp_conformance.report.results import CaseResult, RankReport
from fsdp_conformance.spec.clauses import CLAUSES

ENGINE = """
def broken():
    raise AssertionError("the engine's own")

def call(hook):
    hook()
"""
SUITE = """
import unittest

def unreached():
    assert 0

def wrong():
    raise AssertionError

def check_engine():
    engine["broken"]()

class Base(unittest.TestCase):
    def inherited(self):
        self.assertTrue(0)

class TestOther(Base):
    def test_plain(self):
        assert "other"

class TestIt(Base):
    def test_plain(self):
        assert 1
        assert 0

    def test_inherited(self):
        self.inherited()

    def test_block(self):
        with self.assertRaises(ValueError):
            pass

    def test_other_exception(self):
        self.assertRaises(ValueError, lambda: 1 / 0)

    def test_argument(self):
        self.assertIsNone(wrong())

    def test_engine(self):
        check_engine()

    def test_hook(self):
        engine["call"](lambda: self.fail())

    def test_handled(self):
        try:
            assert 0
        except AssertionError:
            1 / 0
"""


def result_with(story):
    return CaseResult("", "", [], Verdict.FAIL, 0.0, ranks=[RankReport(0, "raised", story)])


def written(file, source):
    file.parent.mkdir()
    file.write_text(source)
    return str(file)


@pytest.mark.parametrize(
    ("method", "failed_by_text"),
    [
        ("test_plain", {"assert 1": False, "assert 0": True}),
        ("test_inherited", {"self.assertTrue(0)": True}),
        ("test_block", {"self.assertRaises(ValueError)": True}),
        ("test_other_exception", {"self.assertRaises(ValueError, lambda: 1 / 0)": False}),
        ("test_argument", {"self.assertIsNone(wrong())": False, "raise AssertionError": True}),
        ("test_engine", {"check_engine()": False}),
        ("test_hook", {"self.fail()": True}),
        ("test_handled", {"assert 0": False}),
    ],
)
def test_what_is_reached_and_what_failed(tmp_path, method, failed_by_text):
    engine = runpy.run_path(written(tmp_path / "reference_impl_x" / "engine.py", ENGINE))
    file = written(tmp_path / "suites" / "test_it.py", SUITE)
    case = runpy.run_path(file, {"engine": engine})["TestIt"](method)
    with pytest.raises((AssertionError, ZeroDivisionError)) as raised:
        getattr(case, method)()
    result = result_with("".join(traceback.format_exception(raised.value)))
    reached = assertions.reached_from(file, "TestIt", method)
    assert {each.text: each.failed_in(result) for each in reached} == failed_by_text


def test_every_assertion_of_the_suites_belongs_to_a_case():
    reached = set().union(*map(assertions.assertions_of, suite_cases()))
    in_files = {
        (file, node.lineno)
        for file in {case.address.file for case in suite_cases()}
        for node in ast.walk(ast.parse(Path(file).read_bytes()))
        if isinstance(node, ast.Assert | ast.Raise | ast.Call) and assertions._asserts(node)
    }
    assert {(each.file, each.first_line) for each in reached} == in_files


def test_also_names_clauses_or_suites():
    assert {name for entry in entries().values() for name in entry.also} <= {*CLAUSES, *suite_names()}


class FailingBench:
    """Each case fails at its first assertion."""

    def __init__(self, unmutated_passes):
        self.unmutated_passes = lambda case: unmutated_passes

    def run(self, adapter, case):
        first = min(assertions.assertions_of(case))
        return result_with(
            f'Traceback (most recent call last):\n  File "{first.file}", line {first.first_line}, in test\n'
            f'  File "case.py", line 1, in {first.callee}\nAssertionError\n'
        )


@pytest.mark.parametrize("unmutated_passes", [True, False])
def test_a_failure_counts_if_the_unmutated_engine_passes(unmutated_passes):
    mutant, cases = entries()["rank0_writeback_is_accepted"], suite_cases()
    every = set().union(*map(assertions.assertions_of, cases))
    left = set(every)
    proven = [each for each, _ in assertions.provoke(FailingBench(unmutated_passes), mutant, cases, left)]
    assert [each.callee for each in proven] == ["assertRaises"] * unmutated_passes
    assert left == every - set(proven)


def test_listing_runs_nothing(monkeypatch, capsys):
    monkeypatch.delattr(command, "Runner")
    assert cli.main(["mutants", "--assertions", "--list", "--fsdp-suite", "logging"]) == 0
    assert {line.partition(":")[0] for line in capsys.readouterr().out.splitlines()} == {
        "suites/test_logging.py"
    }
