import re

import pytest
from sample_reports import HEAD, MLP, PRIMES, failing_report, narrowed, passing_report, with_verdict

from fsdp_conformance.report.results import Pairs
from fsdp_conformance.spec.errors import SetupError


def test_matrix_has_a_row_for_each_clause_and_a_column_for_each_implementation(command):
    code, out = command("compare", failing_report(), narrowed(passing_report(implementation="other"), MLP))
    rows = [re.split(r"\s{2,}", line) for line in out.splitlines()]
    assert code == 0 and rows[0] == ["clause", "acme", "other"]
    assert ["[core]", "fails", "incomplete"] in rows
    assert ["parity.gradients", "fail 1/2 (silent)", "pass 1/2"] in rows
    assert ["offload.host", "unsupported", "-"] in rows
    assert "other: The run was narrowed" in out and "From " not in out


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("pass", "fail", "regressed"),
        ("pass", "refused", "regressed"),
        ("pass", "unsupported", "regressed"),
        ("crash", "pass", "fixed"),
        ("fail", "refused", "fixed"),
        ("fail", "unsupported", "no longer judged"),
        ("pass", "not-run", "no longer judged"),
        ("unsupported", "fail", "newly judged and broken"),
        ("fail", "crash", "changed otherwise"),
    ],
)
def test_changes_between_two_runs(command, old, new, change):
    before = with_verdict(passing_report(), HEAD, old)
    after = with_verdict(passing_report(implementation_version="1.3"), HEAD, new)
    assert command("compare", before, after)[1].endswith(
        f"From acme (1.2.0) to acme (1.3):\n  {change} (1):\n    {HEAD} [tied.shared] {old} -> {new}\n"
    )


@pytest.mark.parametrize(("choice", "change"), [("clip=two", "fixed"), ("clip=one", "changed otherwise")])
def test_a_row_is_fixed_only_if_it_is_the_same_program(command, choice, change):
    before = with_verdict(passing_report(), HEAD, "fail", pairs=Pairs([], [], ["clip=two"]))
    after = with_verdict(passing_report(), HEAD, "pass", pairs=Pairs([], [], [choice]))
    assert f"  {change} (1):" in command("compare", before, after)[1]


def test_a_row_that_fails_with_another_program_is_newly_broken(command):
    before = with_verdict(passing_report(), HEAD, "pass", pairs=Pairs([], [], ["clip=two"]))
    after = with_verdict(passing_report(), HEAD, "fail", pairs=Pairs([], [], ["clip=one"]))
    assert "  newly judged and broken (1):" in command("compare", before, after)[1]


def test_a_failure_that_was_left_out_is_not_fixed(command):
    out = command("compare", failing_report(), narrowed(passing_report(), PRIMES))[1]
    assert "fail -> absent" in out and "fixed" not in out


def test_scoreboard_leads_with_one_row_for_each_implementation(command, tmp_path):
    path = tmp_path / "scoreboard.md"
    command("compare", passing_report(implementation="good"), failing_report(), "--markdown", path)
    lines = path.read_text().splitlines()
    good = "| good | 1.2.0 | 1.0 | cpu | conformant | 2 of 2 claimed | 0 | 0 | 0 | 0 | 0 | 0 |"
    assert lines[6] == f"{good} 5 pass, 1 unsupported |"
    assert lines[7].startswith(
        "| acme | 1.2.0 | 1.0 | cpu | **fails** | 0 of 2 claimed | 2 | 1 | 0 | 0 | 0 | 3 |"
    )
    assert "| **tied.shared** Tied weights stay tied. | pass | **timeout** |" in lines


def test_scoreboard_never_replaces_a_report(command, tmp_path):
    with pytest.raises(SetupError, match="would overwrite"):
        command("compare", "--markdown", tmp_path / "a.json", passing_report())
