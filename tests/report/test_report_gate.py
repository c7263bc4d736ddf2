from dataclasses import replace

import pytest
from sample_reports import HEAD, KEPT, MLP, PEAK, PRIMES, narrowed, passing_report, with_verdict

from fsdp_conformance.report.storage import read_report
from fsdp_conformance.spec.errors import SetupError

GOOD = passing_report()
CUDA = {"device": "cuda", "device_requested": "cuda", "backend": "nccl", "device_count": 4}


@pytest.mark.parametrize("profile", ["core", "all", "Tied, bounded-memory"])
def test_a_full_clean_run_is_conformant(command, profile):
    code, out = command("gate", GOOD, "--profile", profile)
    assert code == 0 and "gate passed: conformant" in out


def test_a_filtered_run_is_refused_with_what_is_missing(command):
    code, out = command("gate", narrowed(GOOD, PRIMES, selection="-k uneven"))
    assert code == 1 and "-k uneven" in out and MLP in out and KEPT in out and HEAD not in out


@pytest.mark.parametrize(
    ("report", "code", "words"),
    [
        (with_verdict(GOOD, MLP, "fail", message="far off"), 1, "fail: far off"),
        (with_verdict(GOOD, MLP, "timeout"), 1, MLP),
        (with_verdict(GOOD, MLP, "crash"), 1, MLP),
        (with_verdict(GOOD, MLP, "not-run", message="needs 4 devices"), 1, "needs 4 devices"),
        (with_verdict(GOOD, MLP, "unsupported"), 1, "unsupported, though required"),
        (
            with_verdict(GOOD, PRIMES, "unsupported", features=["compile"]),
            1,
            "No case judged 1 required clause",
        ),
        (with_verdict(GOOD, MLP, "error"), 2, "error of the harness"),
        (with_verdict(with_verdict(GOOD, MLP, "error"), KEPT, "fail"), 1, "error of the harness"),
        (passing_report(interrupted="Ctrl-C"), 1, "ended early: Ctrl-C"),
        (passing_report(device_requested="cuda"), 2, "fell back to cpu"),
        (replace(GOOD, cases=[]), 1, "3 required cases missing"),
        (replace(GOOD, catalog={}), 2, "does not list the installed cases"),
        (replace(GOOD, clauses=GOOD.clauses[1:]), 2, "parity.gradients"),
        (replace(GOOD, cases=[], clauses=[], catalog={"a": []}), 1, "no clause of core"),
    ],
    ids=lambda value: "",
)
def test_refusals(command, report, code, words):
    got, out = command("gate", report)
    assert got == code and words in out and "conformant" not in out


@pytest.mark.parametrize("verdict", ["warn", "refused"])
def test_warnings_and_refusals_are_acceptable(command, verdict):
    assert command("gate", with_verdict(GOOD, HEAD, verdict), "--profile", "tied")[0] == 0


def test_a_core_case_may_lack_a_feature_that_is_not_requested(command):
    report = with_verdict(GOOD, KEPT, "unsupported")
    assert command("gate", report)[0] == 0
    assert command("gate", report, "--profile", "all")[0] == 1


def test_an_unclaimed_profile_is_refused_even_if_expected(command, expectations_file):
    path = expectations_file('feature = "cpu-offload"\nverdict = "unsupported"')
    code, out = command("gate", GOOD, "--profile", "cpu-offload", "--expect", path)
    assert code == 1 and "does not claim cpu-offload" in out


def test_failures_outside_the_profiles_are_only_noted(command):
    code, out = command("gate", with_verdict(GOOD, HEAD, "fail"))
    assert code == 0 and "Outside the requested profiles, 1 case failed" in out


def test_a_misspelt_profile_is_a_broken_set_up(command):
    with pytest.raises(SetupError, match="Did you mean 'tied'"):
        command("gate", GOOD, "--profile", "teid")


@pytest.mark.parametrize("demand", [("--device", "cuda"), ("--backend", "nccl"), ("--min-devices", "4")])
def test_the_machine_must_be_the_one_demanded(command, demand):
    code, out = command("gate", GOOD, *demand)
    assert code == 2 and demand[1] in out.splitlines()[0]
    assert command("gate", passing_report(**CUDA), *demand)[0] == 0


def test_an_empty_demand_is_not_no_demand(command):
    with pytest.raises(SystemExit, match="2"):
        command("gate", GOOD, "--device", "")


@pytest.mark.parametrize(
    ("field", "flag"),
    [("devices_shared", "--allow-shared-devices"), ("cuda_redirected", "--allow-redirected-cuda")],
)
def test_stand_ins_count_only_when_allowed(command, field, flag):
    report = passing_report(**CUDA, **{field: True})
    code, out = command("gate", report)
    assert code == 2 and flag in out
    assert command("gate", report, flag)[0] == 0


def test_expected_failures_give_no_regression_and_any_change_is_refused(command, expectations_file):
    path = expectations_file(f'case = "{MLP}"\nverdict = "fail"')
    known = with_verdict(GOOD, MLP, "fail")
    code, out = command("gate", known, "--expect", path)
    assert code == 0 and "no regression" in out and "conformant" not in out
    for changed, culprit in [(with_verdict(known, PRIMES, "fail"), PRIMES), (GOOD, "unexpected pass")]:
        code, out = command("gate", changed, "--expect", path)
        assert code == 1 and culprit in out and "no regression" not in out


def test_expectations_recorded_in_the_report_excuse_nothing(command):
    assert command("gate", with_verdict(GOOD, MLP, "fail", expected=["fail"]))[0] == 1


def test_a_stale_entry_is_refused_in_a_full_run_only(command, expectations_file):
    path = expectations_file('case = "gone"\nverdict = "fail"')
    code, out = command("gate", GOOD, "--expect", path)
    assert code == 1 and "'gone' matches no case" in out
    assert command("gate", narrowed(GOOD, MLP, KEPT, PRIMES), "--expect", path)[0] == 0


def test_the_parts_of_a_split_job_pass_only_together(command):
    parts = narrowed(GOOD, MLP, KEPT), narrowed(GOOD, PRIMES, PEAK)
    assert [command("gate", part)[0] for part in parts] == [1, 1]
    assert command("gate", *parts)[0] == 0


def test_a_retry_fills_a_gap_but_hides_no_failure(command):
    assert command("gate", with_verdict(GOOD, MLP, "not-run"), GOOD)[0] == 0
    assert command("gate", with_verdict(GOOD, MLP, "fail"), GOOD)[0] == 1
    assert command("gate", GOOD, with_verdict(GOOD, MLP, "fail"))[0] == 1


@pytest.mark.parametrize(
    "flaw", [{"interrupted": "lost node"}, {"device_count": 1}, {"devices_shared": True}]
)
def test_a_merged_run_is_no_better_than_its_worst_part(command, flaw):
    assert command("gate", passing_report(**CUDA), passing_report(**CUDA | flaw), "--min-devices", "2")[0]


@pytest.mark.parametrize(
    "other", [{"implementation": "b"}, {"device": "sim"}, {"versions": {"torch": "2.11"}}, {"features": []}]
)
def test_different_jobs_do_not_merge(command, other):
    with pytest.raises(SetupError, match=r"run0 and .*run1 are not parts of one job"):
        command("gate", GOOD, passing_report(**other))


def test_report_stores_the_merged_run(command, tmp_path):
    ids = list(GOOD.catalog)
    command("report", narrowed(GOOD, *ids[:2]), narrowed(GOOD, *ids[2:]), "--output", tmp_path / "all")
    merged = read_report(tmp_path / "all")
    assert merged.cases == GOOD.cases and merged.run.selection == []


@pytest.mark.parametrize(("shared", "code"), [(PEAK, 0), (MLP, 2)])
def test_sharing_matters_only_in_required_cases(command, shared, code):
    report = with_verdict(passing_report(**CUDA, devices_shared=True), shared, "pass", devices_shared=True)
    assert command("gate", report)[0] == code


@pytest.mark.parametrize(
    ("report", "code", "words"),
    [
        (replace(narrowed(GOOD, MLP), own=[MLP], catalog={}), 0, "own: 1 pass"),
        (replace(with_verdict(GOOD, MLP, "fail"), own=[MLP]), 1, MLP),
        (replace(with_verdict(GOOD, KEPT, "fail"), own=[MLP]), 0, "own: 1 pass"),
        (replace(narrowed(GOOD, MLP), own=[MLP, KEPT]), 1, "1 case of your own missing"),
        (GOOD, 1, "No case of your own"),
    ],
    ids=lambda value: "",
)
def test_own_cases_and_models(command, report, code, words):
    got, out = command("gate", report, "--profile", "own")
    assert got == code and words in out


def test_a_run_with_fixed_choices_does_not_prove_combinations(command):
    _, out = command("gate", passing_report(given_choices="mesh=one"), "--profile", "combinations")
    assert "does not prove combinations" in out
