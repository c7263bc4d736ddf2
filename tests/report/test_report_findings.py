"""One fault is one finding, a refusal shows whether it was meant, and an entry excuses only what it says."""

from dataclasses import replace

import pytest
from sample_reports import HEAD, MLP, PRIMES, failing_report, passing_report, with_verdict

from fsdp_conformance.report.causes import findings
from fsdp_conformance.report.expectations import load_expectations
from fsdp_conformance.report.render.terminal import summary_lines
from fsdp_conformance.report.results import CaseResult, Cause
from fsdp_conformance.report.storage import RENDERINGS
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict

REFUSAL = "ValueError: scalar 'gain' is not supported"


def one_fault_in_hybrid():
    """It fails hybrid cases under five clauses. A second fault raises in three other cases."""
    report = passing_report()
    for clause in report.clauses:
        for number in range(12):
            features = [
                "full-grads",
                *(["hybrid"] if number < 4 else []),
                *(["clipping"] if number % 2 else []),
            ]
            case = CaseResult(
                f"{clause.id}::{number}", "any", [clause.id], Verdict.PASS, 0, features=features
            )
            if number < 3:
                case = replace(
                    case, verdict=Verdict.FAIL, silent=True, message=f"gradient differs by {number}"
                )
            if number > 8 and clause.profile == "tied":
                case = replace(case, verdict=Verdict.FAIL, silent=False, message=f"KeyError: {number}")
            report.cases.insert(0, case)
    return report


def test_failures_are_grouped_by_cause_with_silent_ones_first():
    found = [(each.symptom, each.cause, len(each.clauses)) for each in findings(one_fault_in_hybrid())]
    assert found == [("silent", "cases with hybrid: 15 of 20 fail", 5), ("loud", "raises KeyError:", 1)]


def test_a_fault_that_two_ranks_cannot_show_is_one_finding():
    report = passing_report()
    for clause in report.clauses:
        for size in (1, 2, 2, 2, 3, 4):
            name, verdict = f"{clause.id}::{len(report.cases)}", Verdict.FAIL if size > 2 else Verdict.PASS
            report.cases.append(
                CaseResult(name, "any", [clause.id], verdict, 0, clause.id, size, silent=True)
            )
    causes = [
        Cause(["mesh=three"], Verdict.FAIL, "output differs", True, world_size=3),
        Cause(["clip=two"], Verdict.FAIL, "norm differs", True, world_size=2),
    ]
    found = findings(with_verdict(report, HEAD, "fail", causes=causes, world_size=4))
    assert [(each.cause, len(each.cases)) for each in found] == [
        ("cases with 3 or more ranks: 10 of 10 fail", 11),
        ("programs with clip=two", 1),
    ]


def test_every_rendering_lists_the_findings_in_order():
    report = one_fault_in_hybrid()
    texts = [
        "\n".join(summary_lines(report)),
        RENDERINGS["report.html"](report),
        RENDERINGS["summary.md"](report),
    ]
    assert all(text.index("cases with hybrid") < text.index("raises KeyError") for text in texts)


def test_a_report_that_recorded_no_symptoms_gets_them_from_its_messages():
    report = with_verdict(failing_report(), PRIMES, "fail", message="RuntimeError: no")
    symptoms = {each.cases[0].id: each.symptom for each in findings(report)}
    assert [symptoms[name] for name in (MLP, PRIMES, HEAD)] == ["silent", "loud", "loud"]


def test_an_undeclared_refusal_is_shown_everywhere(command):
    report = with_verdict(passing_report(), HEAD, "refused", message=REFUSAL)
    for shown, each in ((True, report), (False, with_verdict(report, HEAD, "refused", declared=True))):
        texts = [render(each) for render in RENDERINGS.values()]
        texts += [command("report", each)[1], command("gate", each, "--profile=tied")[1]]
        assert ["undeclared" in text for text in texts] == [shown] * 5
        assert ("refused (undeclared)" in command("compare", each)[1]) == shown


@pytest.mark.parametrize(
    ("detail", "plain", "strict"),
    [
        ('refusal = "ValueError: scalar * not supported"', 0, 0),
        ('message = "not supported"', 0, 1),
        ('refusal = "TypeError: scalar"', 1, 1),
        ('refusal = "ValueError: empty"', 1, 1),
    ],
)
def test_the_gate_can_demand_declarations(command, expectations_file, detail, plain, strict):
    report = with_verdict(passing_report(), HEAD, "refused", message=REFUSAL)
    gate = (
        "gate",
        report,
        "--profile=tied",
        "--expect",
        expectations_file(f'case = "{HEAD}"\nverdict = "refused"\n{detail}'),
    )
    assert (command(*gate)[0], command(*gate, "--require-declared-refusals")[0]) == (plain, strict)


@pytest.mark.parametrize(
    ("detail", "code"),
    [
        ('message = "Gradient * the  oracle"', 0),
        ('message = "KeyError"', 1),
        ('symptom = "silent"', 0),
        ('symptom = "loud"', 1),
    ],
)
def test_a_new_fault_cannot_hide_under_an_old_reason(command, expectations_file, detail, code):
    path = expectations_file(f'case = "{MLP}"\nverdict = "fail"\n{detail}')
    assert command("gate", failing_report(), "--expect", path)[0] == code


@pytest.mark.parametrize(
    "entry", ['verdict = "refused"\nrefusal = "ValueError: *"', 'verdict = "fail"\nrefusal = "A: b"']
)
def test_a_meaningless_declaration_names_its_line(expectations_file, entry):
    with pytest.raises(SetupError, match=r"expected\.toml:6: "):
        load_expectations(expectations_file(f'case = "x"\n{entry}'))


def test_an_entry_for_nearly_every_case_draws_a_warning(command, expectations_file):
    for pattern, warned in (("*", True), (MLP, False)):
        path = expectations_file(f'case = "{pattern}"\nverdict = ["pass", "fail", "unsupported"]')
        code, out = command("gate", failing_report(), "--expect", path)
        assert code == 0 and ("warning: " in out and "excuses 5 of 5 cases" in out) == warned


def test_a_stored_feature_that_does_not_exist_is_no_excuse(command):
    report = with_verdict(passing_report(), MLP, "unsupported", features=["odd-sizes"])
    assert command("gate", report)[0] == 1
    assert "failing the run: 1 case (1 unsupported)" in summary_lines(report)


def test_cases_of_a_newer_spec_are_neither_demanded_nor_stale(command, expectations_file):
    path = expectations_file('case = "newer"\nverdict = "fail"')
    older = replace(passing_report(spec_version="1"), newer_cases={"newer": ["parity.gradients"]})
    assert command("gate", passing_report(), "--expect", path)[0] == 1
    assert [command("gate", older, "--expect", path, f"--spec={n}")[0] for n in (1, 2)] == [0, 2]
    command("expect", older, "--update", path)
    assert "newer" in path.read_text()


def test_an_entry_can_hold_for_some_versions_of_the_spec(command, expectations_file):
    path = expectations_file(f'case = "{MLP}"\nverdict = "fail"\nspec = ">=2"')
    assert [command("gate", passing_report(spec_version=n), "--expect", path)[0] for n in "12"] == [0, 1]
