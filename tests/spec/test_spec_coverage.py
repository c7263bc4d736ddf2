import ast
import re
import runpy
from pathlib import Path

import pytest

import fsdp_conformance
from fsdp_conformance.authoring.catalog import suite_cases, suite_names
from fsdp_conformance.cli import main
from fsdp_conformance.cli.spec import cases_by_clause, markdown
from fsdp_conformance.imports.locations import SUITES
from fsdp_conformance.report.expectations import load_expectations
from fsdp_conformance.spec.clauses import CLAUSES

ROOT = Path(__file__).parents[2]


def test_every_clause_has_a_case():
    cases = cases_by_clause()
    assert [name for name in CLAUSES if not cases[name]] == []


def test_every_case_has_a_clause_of_the_spec():
    strays = [c.id for c in suite_cases() if not c.clauses or any(k.id not in CLAUSES for k in c.clauses)]
    assert strays == []


def test_clause_ids_name_a_file_of_cases():
    assert {name.partition(".")[0] for name in CLAUSES} == set(suite_names())


def test_the_page_is_current():
    page = (ROOT / "docs" / "spec.md").read_text()
    assert page == markdown(), "run: fsdp-conformance spec --markdown > docs/spec.md"


def test_core_needs_no_accelerator():
    assert [c.id for c in suite_cases() if c.min_devices and c.clauses[0].profile == "core"] == []


@pytest.mark.parametrize("file", sorted(SUITES.glob("test_*.py")), ids=lambda file: file.stem[5:])
def test_cases_are_device_neutral_and_never_return_early(file):
    source = file.read_text()
    assert "cuda" not in source.lower()
    assert not re.search(r"\b(atol|rtol|allclose|assertAlmostEqual|skipTest)\b", source)
    methods = [n for n in ast.walk(ast.parse(source)) if getattr(n, "name", "").startswith("test_")]
    assert [n.lineno for m in methods for n in ast.walk(m) if isinstance(n, ast.Return) and not n.value] == []


def test_every_public_name_loads():
    assert all(getattr(fsdp_conformance, name) is not None for name in fsdp_conformance.__all__)


@pytest.mark.parametrize("file", sorted((ROOT / "reports" / "expected").glob("*.toml")), ids=lambda f: f.stem)
def test_bundled_expectations_name_only_what_exists(file):
    from fsdp_conformance.ranks.runner import Runner

    cases = [Runner.blank_result(case) for case in suite_cases()]
    # Which features a case needs is known only once it has run.
    expectations = load_expectations(file)
    assert [entry for entry in expectations.unmatched(cases) if "feature" not in entry] == []
    assert [name for e in expectations.entries for name in e.names if "test_row" in name] == []


def test_the_findings_page_is_current():
    page = runpy.run_path(str(ROOT / "reports" / "findings.py"))["page"]()
    remedy = "Run: python reports/findings.py > docs/findings.md"
    assert (ROOT / "docs" / "findings.md").read_text() == page + "\n", remedy


def test_spec_command_lists_level_reason_and_cases(capsys):
    assert main(["spec", "Uneven.Scalars"]) == 0
    printed = capsys.readouterr().out
    assert "uneven.scalars  [CORRECT-OR-REFUSED, profile core]" in printed
    assert "Why: They have no rows to split." in printed
    assert "suites/test_uneven.py::TestUneven::test_parameter_without_rows_scalar_w3" in printed
    assert "uneven.parity" not in printed


def test_spec_command_suggests_the_nearest_name(capsys):
    assert main(["spec", "cliping"]) == 2
    assert "Did you mean 'clipping'?" in capsys.readouterr().err
