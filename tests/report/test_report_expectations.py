from dataclasses import replace
from pathlib import Path

import pytest
from sample_reports import CLAUSES, HEAD, KEPT, MLP, OFFLOAD, case_of, passing_report

from fsdp_conformance.report.expectations import load_expectations, objection
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict

REPORT = passing_report()
BY_ID = {clause.id: clause for clause in CLAUSES}
STORED = Path(__file__).parent / "stored" / "format1.toml"


def objection_to(case_id, verdict, expectations=None, **fields):
    return objection(
        replace(case_of(REPORT, case_id), verdict=Verdict(verdict), **fields), BY_ID, expectations
    )


def test_without_a_file_only_failures_and_a_declined_core_object():
    assert {v for v in Verdict if objection_to(HEAD, v)} == {"fail", "timeout", "crash", "error"}
    assert "core profile cannot be declined" in objection_to(MLP, "unsupported")
    assert objection_to(KEPT, "unsupported", features=["no-reshard"]) is None


def test_with_a_file_unlisted_means_pass(expectations_file):
    expectations = load_expectations(expectations_file())
    assert {v for v in Verdict if not objection_to(HEAD, v, expectations)} == {"pass", "not-run"}


def test_only_the_listed_verdicts_are_accepted(expectations_file):
    expectations = load_expectations(expectations_file(f'case = "{HEAD}"\nverdict = ["fail", "crash"]'))
    assert {v for v in Verdict if not objection_to(HEAD, v, expectations)} == {"fail", "crash", "not-run"}
    complaint = objection_to(HEAD, "pass", expectations)
    assert "unexpected pass" in complaint and "expected.toml:3" in complaint


def test_the_most_specific_entry_wins(expectations_file):
    subjects = ['feature = "tied"', 'clause = "tied.*"', 'case = "*::TestTied::*"', 'clause = "Tied.Shared"']
    subjects += [f'case = "{HEAD}"', f'case = "{HEAD}"\ndevice = "cpu"']
    entries = [f'{subject}\nverdict = "fail"\nreason = "{rank}"' for rank, subject in enumerate(subjects)]
    for last in range(len(entries)):
        expectations = load_expectations(expectations_file(*entries[: last + 1]))
        assert expectations.lookup(case_of(REPORT, HEAD)).reason == str(last)
        assert expectations.lookup(case_of(REPORT, MLP)) is None


def test_a_feature_that_starts_to_work_is_an_unexpected_pass(expectations_file):
    expectations = load_expectations(expectations_file('feature = "cpu-offload"\nverdict = "unsupported"'))
    assert objection_to(OFFLOAD, "unsupported", expectations) is None
    assert "unexpected pass" in objection_to(OFFLOAD, "pass", expectations)


def test_brackets_in_a_pattern_are_literal(expectations_file):
    expectations = load_expectations(expectations_file('case = "*test_mlp[2]"\nverdict = "fail"'))
    assert expectations.lookup(case_of(REPORT, MLP))
    assert not expectations.lookup(replace(case_of(REPORT, MLP), id="test_mlp2"))


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ('device = ["CPU", "sim"]', True),
        ('device = "cuda"', False),
        ('backend = "nccl"', False),
        ('torch = "==2.13.*"', True),
        ('torch = "<2.13"', False),
        ('library = "acme-lib>=0.16"', True),
        ('library = ["acme-lib>=0.16", "absent>=1"]', False),
        ('library = ">=1.2,<2"', True),
        ('library = ">1.2"', False),
    ],
)
def test_conditions(expectations_file, condition, holds):
    expectations = load_expectations(expectations_file(f'case = "*"\nverdict = "fail"\n{condition}'))
    assert bool(expectations.for_run(REPORT.run).entries) is holds


def test_each_name_that_matches_nothing_is_reported_with_the_nearest(expectations_file):
    path = expectations_file(
        f'case = ["{MLP}", "{HEAD}s"]\nverdict = "fail"\nreason = """one\n[[expect]]\ntwo"""',
        'clause = ["parity.*", "gone.*"]\nverdict = "fail"',
    )
    first, second = load_expectations(path).unmatched(REPORT.cases)
    assert first.startswith(f"{path}:3:") and first.endswith(f"Did you mean {HEAD!r}?")
    assert second.startswith(f"{path}:10: clause 'gone.*'")


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ('case = "a"\nverdct = "fail"', ":5: unknown key 'verdct'. Did you mean 'verdict'"),
        ('case = "a"\nverdict = "fial"', ":5: unknown verdict 'fial'. Did you mean 'fail'"),
        ('feature = "cpu-ofload"\nverdict = "fail"', ":4: .*Did you mean 'cpu-offload'"),
        ('case = "a"\nverdict = "error"', ":5: error cannot be expected"),
        ('case = "a"\nverdict = "not-run"', ":5: not-run cannot be expected"),
        ('case = "a"', ":3: .*needs a verdict"),
        ('case = "a"\nclause = "b"\nverdict = "fail"', ":3: .*exactly one of"),
        ('case = []\nverdict = "fail"', ":4: .*not empty"),
        ('case = "a"\nverdict = "fail"\nreason = " "', ":6: .*needs a reason"),
        ('case = "a"\nverdict = "fail"\ntorch = "2.13"', ":6: .*not a version specifier"),
        ('case = "a"\nverdict = "fail"\ntorch = 2.13', ":6: .*quoted string"),
        ('case = "a"\nverdict = "fail"\nlibrary = "acme 1"', ":6: .*not a library"),
        ('case = "a"\nverdict = fail', ": not valid TOML.* line 5"),
        ('case = "a"\nverdict = "fail"\nverdict = "crash"', ': not valid TOML.*"verdict" already exists'),
        ('case = \u201ca\u201d\nverdict = "fail"', ": not valid TOML.* line 4"),
        ('case = "a"\nverdict.x = "fail"', r":\d: verdict must be a quoted string"),
    ],
)
def test_a_mistake_is_reported_with_its_line(expectations_file, entry, complaint):
    with pytest.raises(SetupError, match=rf"expected\.toml{complaint}"):
        load_expectations(expectations_file(entry))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "starts with the line: format = 1"),
        ("format = 2\nother = 1", "newer than this release"),
        ("format = 1\n[[expects]]", ":2: .*Did you mean 'expect'"),
        ("format = 1\n[expect]", ":2: .*double brackets"),
        ("#" * (2**20 + 1), "limit is 1 MiB"),
    ],
    ids=["empty", "newer", "misspelt", "single brackets", "oversized"],
)
def test_a_file_of_another_shape_is_refused(tmp_path, text, complaint):
    (tmp_path / "e.toml").write_text(text)
    with pytest.raises(SetupError, match=complaint):
        load_expectations(tmp_path / "e.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_typed_loosely_on_windows_reads_the_same(tmp_path, encoding):
    text = STORED.read_text("utf-8").replace('verdict = "fail"', ' Verdict = " FAIL"  ')
    path = tmp_path / "e.toml"
    path.write_text(text.replace("cpu-offload", "CPU_OFFLOAD"), encoding=encoding, newline="\r\n")
    assert load_expectations(path).entries == load_expectations(STORED).entries
