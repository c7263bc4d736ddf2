"""Expectations files that name a row by its number, or a retired case or clause."""

from dataclasses import replace

import pytest
from sample_reports import MLP, passing_report

from fsdp_conformance.report.expectations import load_expectations
from fsdp_conformance.report.results import CaseResult, Cause
from fsdp_conformance.spec.verdicts import Verdict

ROW = "suites/test_combinations.py::TestCombinations::test_row_7"
GONE = (
    'case = "suites/test_parity.py::TestPairs::test_row_w3_bf16_meta_synced_twice_adamw_w3"',
    'case = "suites/test_parity.py::*::test_row_*_twice_reentrant_*"',
    'clause = "parity.pairwise"',
    'case = "suites/test_combinations.py::TestCombinations::test_row_9999"',
)


def report_with_row(verdict, message):
    report = passing_report()
    report = replace(report, cases=[case for case in report.cases if case.verdict is Verdict.PASS])
    clauses = report.catalog[MLP]
    causes = [Cause(["offload=on", "route=twice"], verdict, message, True, False, None)]
    row = CaseResult(ROW, "combinations", clauses, verdict, 0, message, causes=causes)
    return replace(report, cases=[*report.cases, row], catalog=report.catalog | {ROW: clauses})


@pytest.mark.parametrize("subject", GONE)
def test_a_name_that_is_gone_fails_no_run_and_the_update_removes_it(command, expectations_file, subject):
    path = expectations_file(f'{subject}\nverdict = "fail"')
    assert command("gate", passing_report(), "--expect", path)[0] == 0
    some = replace(passing_report(), cases=passing_report().cases[:1])
    assert "1 change" in command("expect", some, "--update", path)[1]
    assert load_expectations(path).entries == ()


def test_a_misspelt_name_of_a_retired_case_is_still_reported(command, expectations_file):
    path = expectations_file('case = "suites/test_parity.py::TestPairs::test_rwo_*"\nverdict = "fail"')
    assert command("gate", passing_report(), "--expect", path)[0] == 1


def test_a_row_becomes_its_cause_with_the_same_reason_and_conditions(command, expectations_file):
    report = report_with_row(Verdict.FAIL, "gradient differs")
    conditions = f'device = "{report.run.device}"\ntorch = ">=2"'
    path = expectations_file(f'case = "{ROW}"\nverdict = "fail"\n{conditions}\nreason = "freed early"')
    (before,) = load_expectations(path).entries
    assert command("gate", report, "--expect", path)[0] == 0
    command("expect", report, "--update", path)
    (after,) = load_expectations(path).entries
    assert (after.subject.value, after.names) == ("cause", ("offload=on route=twice",))
    assert (after.reason, after.conditions) == (before.reason, before.conditions)
    assert command("gate", report, "--expect", path)[0] == 0
    assert "0 changes" in command("expect", report, "--update", path)[1]


def test_a_declared_refusal_stays_declared(command, expectations_file):
    report = report_with_row(Verdict.REFUSED, "ValueError: no offload")
    path = expectations_file(f'case = "{ROW}"\nverdict = "refused"\nrefusal = "ValueError: offload"')
    command("expect", report, "--update", path)
    assert ROW not in path.read_text()
    assert command("gate", report, "--expect", path, "--require-declared-refusals")[0] == 0


def test_a_row_with_another_verdict_passes_no_reason_on(command, expectations_file):
    path = expectations_file(f'case = "{ROW}"\nverdict = "refused"\nreason = "no offload"')
    command("expect", report_with_row(Verdict.FAIL, "gradient differs"), "--update", path)
    assert "TODO" in path.read_text() and "no offload" not in path.read_text()
