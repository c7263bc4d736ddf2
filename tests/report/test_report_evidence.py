"""A finding names its symptom and its line, what is new comes first, and an entry excuses no worse fault."""

from dataclasses import replace

import pytest
from sample_reports import HEAD, KEPT, MLP, OFFLOAD, PEAK, PRIMES, passing_report, with_verdict

from fsdp_conformance.report.causes import findings
from fsdp_conformance.report.expectations import load_expectations
from fsdp_conformance.report.render.html import render_html
from fsdp_conformance.report.results import Cause
from fsdp_conformance.spec.difference import Difference
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict

LOOK = "too large by a factor of the world size"


def wrong_gradient(report, case_id, share="59.00%", look=LOOK):
    difference = Difference("gradient", "w", 0, 0, 1.0, 1e-6, "", look, ["engine.py:9 in reduce"])
    message = f"gradient w differs from the oracle by 1 ({share} of its size)"
    return with_verdict(report, case_id, "fail", silent=True, message=message, difference=difference)


def test_one_look_from_one_function_is_one_finding_and_a_crash_is_another():
    report = wrong_gradient(wrong_gradient(passing_report(), PRIMES), HEAD)
    report = with_verdict(report, MLP, "crash", message="rank 1 was killed by SIGABRT")
    silent, loud = findings(report)
    assert silent.headline.startswith(f"the gradient is {LOOK}, in ") and len(silent.cases) == 2
    assert loud.headline.startswith("a rank was killed by SIGABRT, in ")
    assert "last written at engine.py:9 in reduce" in render_html(report)


@pytest.mark.parametrize(
    ("what", "words"),
    [("the", "w"), ("loaded", "loaded w"), ("shard of", "shard"), ("in forward,", "w in forward")],
)
def test_a_headline_reads_well_whatever_a_case_calls_its_tensor(what, words):
    difference, message = Difference(what, "w", 0, 0, 1.0, 0.0), f"{what} w is not bit for bit the same"
    report = with_verdict(passing_report(), MLP, "fail", silent=True, message=message, difference=difference)
    assert findings(report)[0].headline.startswith(f"the {words} is wrong, in ")


def test_a_finding_blames_no_feature_or_clause_that_plays_no_part():
    report = wrong_gradient(passing_report(), HEAD)
    report = with_verdict(report, HEAD, "fail", features=["hybrid", "tied"], needless=["tied"])
    (finding,) = findings(report)
    assert (finding.cause, finding.clauses) == ("1 case with hybrid", [])
    assert "<dt>fails alike without</dt><dd>tied</dd>" in render_html(report)


def test_programs_join_the_hand_written_cases_of_their_feature_or_their_error():
    report = with_verdict(passing_report(), PEAK, "fail", silent=False, message="KeyError: 3")
    for name in (MLP, PRIMES):
        report = with_verdict(report, name, "fail", silent=True, message=name[-9:], features=["hybrid"])
    causes = [
        Cause(["mesh=hybrid"], Verdict.FAIL, "output differs", True, features=["hybrid"]),
        Cause(["clip=two"], Verdict.FAIL, "KeyError: 5", False),
    ]
    found = findings(with_verdict(report, HEAD, "fail", causes=causes))
    assert [[case.id for case in each.cases] for each in found] == [[MLP, PRIMES, HEAD], [HEAD, PEAK]]


def test_the_page_says_first_whether_the_run_failed_and_then_what_is_new(command, expectations_file):
    known = f'case = "{MLP}"\nverdict = "fail"\nreason = "An old bug."'
    misuse = f'case = "{KEPT}"\nverdict = "fail"\nreason = "Built too early."\nmisuse = "Build it later."'
    expected = load_expectations(
        expectations_file(known, misuse, f'case = "{OFFLOAD}"\nverdict = "unsupported"')
    )
    report = wrong_gradient(wrong_gradient(passing_report(), MLP), KEPT)
    assert "The run passed" in render_html(expected.applied_to_report(report))
    report = expected.applied_to_report(wrong_gradient(report, HEAD, look="all zeros"))
    page = render_html(report)
    parts = (
        "The run failed",
        "the gradient is all zeros",
        "reproduce report.json",
        "core: ",
        "An old bug",
        "Build it",
    )
    assert [page.index(part) for part in parts] == sorted(page.index(part) for part in parts)
    header, row = command("compare", report)[1].splitlines()[-2:]
    assert [row[header.index(name)] for name in ("silent bugs", "documented misuse")] == ["2", "1"]


@pytest.mark.parametrize(("share", "code"), [("59.00%", 0), ("65.10%", 0), ("100.00%", 1)])
def test_a_known_fault_that_gets_much_worse_is_a_regression(command, tmp_path, share, code):
    path = tmp_path / "expected.toml"
    command("expect", wrong_gradient(passing_report(), MLP), "--update", path, "--reason", "known")
    status, out = command("gate", wrong_gradient(passing_report(), MLP, share), "--expect", path)
    assert (status, "it has got worse" in out) == (code, bool(code))


def test_a_bound_needs_a_unit(expectations_file):
    with pytest.raises(SetupError, match=r"expected\.toml:6: at_most takes"):
        load_expectations(expectations_file('case = "x"\nverdict = "fail"\nat_most = "80"'))


def test_claims_stand_in_one_place_and_dropping_one_fails_the_gate(command, tmp_path):
    path, report = tmp_path / "expected.toml", passing_report()
    command("expect", report, "--update", path)
    assert load_expectations(path).entries == () and command("gate", report, "--expect", path)[0] == 0
    fewer = replace(
        with_verdict(report, HEAD, "unsupported"), run=replace(report.run, features=["no-reshard"])
    )
    code, out = command("gate", fewer, "--expect", path)
    assert code == 1 and "no longer claims bounded-memory, tied" in out
    assert "removed the claim of tied" in command("expect", fewer, "--update", path)[1]
    assert command("gate", fewer, "--expect", path)[0] == 0


@pytest.mark.parametrize(("delays", "shared"), [(False, False), (True, False), (True, True)])
def test_a_known_race_excuses_a_wrong_number_only_where_it_can_give_one(expectations_file, delays, shared):
    entry = f'case = "{MLP}"\nverdict = "fail"\nmessage = "race(s) on rank *"\nreason = "A known race."'
    report = wrong_gradient(passing_report(delays_find_races=delays), MLP)
    report = with_verdict(report, MLP, "fail", devices_shared=shared)
    judged = load_expectations(expectations_file(entry)).applied_to_report(report)
    assert [finding.known for finding in findings(judged)] == [delays]


def test_a_known_race_matches_what_delays_show_though_its_row_shared_devices(expectations_file):
    entry = f'case = "{MLP}"\nverdict = "fail"\nmessage = "race(s) on rank *"\nreason = "A known race."'
    message = "with delayed gathers, the head.weight is not bit for bit the same"
    report = with_verdict(
        passing_report(delays_find_races=True), MLP, "fail", message=message, devices_shared=True
    )
    judged = load_expectations(expectations_file(entry)).applied_to_report(report)
    assert [finding.known for finding in findings(judged)] == [True]


def test_hangs_in_one_function_are_one_finding_that_names_it():
    report = passing_report()
    for name, where in ((MLP, "a.py:3 in pad"), (HEAD, "a.py:4 in pad"), (PEAK, "a.py:9 in gather")):
        report = with_verdict(report, name, "timeout", message="not finished", where=where)
    assert [{case.id for case in each.cases} for each in findings(report)] == [{MLP, HEAD}, {PEAK}]
    assert "stuck at a.py:9 in gather" in render_html(report)


def test_one_error_at_different_operators_is_one_finding():
    report = passing_report()
    for name, text in ((MLP, "aten.mm.default got mixed"), (HEAD, "aten.add.Tensor got mixed"), (PEAK, "no")):
        report = with_verdict(report, name, "fail", silent=False, message=f"RuntimeError: {text}")
    assert [len(each.cases) for each in findings(report)] == [2, 1]


def test_a_bare_assertion_is_headed_by_what_it_checks():
    message = "AssertionError: 0 != 1 : gathers in backward"
    report = with_verdict(passing_report(), MLP, "fail", silent=True, message=message)
    assert findings(report)[0].headline.startswith('the check "gathers in backward" fails, in ')
