"""Covering, shrinking and going on past a cause, with made-up engines and no ranks."""

from itertools import combinations

import pytest

from fsdp_conformance.programs.covering import one_of_each, stored_programs, triples
from fsdp_conformance.programs.exploration import Exploration, Explorer, pairs_of
from fsdp_conformance.programs.factors import CHOICES
from fsdp_conformance.programs.own_model import adapted, given_program
from fsdp_conformance.programs.program import Program, compatible
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict

ROW = Program.parse("clip=two extra=tiny hooks=forward mesh=three offload=on optimizer=adamw zero=discard")


def explore(*faults, programs=(ROW,)):
    def run(program, as_refusal):
        runs.append(program)
        fails = any(set(fault.split()) <= program.spelled_out for fault in faults)
        return CaseResult("", "", [], Verdict.FAIL if fails else Verdict.PASS, 0, silent=True)
        yield

    runs, found, explorer = [], Exploration(), Explorer(run)
    for program in programs:
        list(explorer.explore(program, found))
    return found, runs


def test_the_stored_rows_cover_every_pair():
    covered = set().union(*map(pairs_of, stored_programs()))
    missing = [pair for pair in combinations(sorted(CHOICES), 2) if compatible(*pair) and pair not in covered]
    assert missing == [], "add rows as programs/covering.py says"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_strength_three_covers_every_triple():
    covered = {t for p in (*stored_programs(), *triples(0)) for t in combinations(sorted(p.choices), 3)}
    possible = [
        t for t in combinations(sorted(CHOICES), 3) if all(compatible(*p) for p in combinations(t, 2))
    ]
    assert set(possible) == covered


def test_a_passing_program_runs_once():
    found, runs = explore()
    assert runs == [ROW] and not found.causes


@pytest.mark.parametrize(
    "fault", ["offload=on", "clip=two mesh=three", "clip=two extra=tiny zero=discard", ""]
)
def test_a_failure_is_shrunk_to_its_cause(fault):
    assert [str(cause) for cause in explore(fault)[0].causes] == [fault]


def test_one_fault_hides_no_other():
    found, _ = explore("offload=on", "clip=two hooks=forward")
    assert sorted(map(str, found.causes)) == ["clip=two hooks=forward", "offload=on"]
    judged = set().union(*(pairs_of(program) for program, _ in found.passed))
    assert {pair for pair in pairs_of(ROW) - judged if "offload=on" not in pair} == {
        ("clip=two", "hooks=forward")
    }


def test_a_known_cause_is_not_run_again():
    other = Program.parse("offload=on route=twice units=root")
    _, runs = explore("offload=on", programs=(ROW, other))
    assert [str(program) for program in runs if program["route"]] == ["route=twice units=root"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mesh=tree", "Did you mean 'mesh=three'"),
        ("mesh=one mesh=four", "do not go together"),
        ("sizes=x", "number"),
    ],
)
def test_a_bad_program_is_explained(text, message):
    with pytest.raises(SetupError, match=message):
        Program.parse(text)


def test_a_program_for_an_own_model_keeps_what_suits_any_model_and_the_given_choices():
    program = Program.parse("recompute=around mesh=three microbatches=local optimizer=adamw")
    given = given_program("mesh=four precision=bfloat16", for_own_model=True)
    assert adapted(program, given, True).words == ["mesh=four", "microbatches=local", "precision=bfloat16"]
    assert "recompute=around" in adapted(program, given, False).words
    with pytest.raises(SetupError, match="about the generated model"):
        given_program("route=twice", for_own_model=True)


def test_strength_one_makes_every_choice():
    assert set().union(*(program.choices for program in one_of_each())) == CHOICES.keys()
    assert len(one_of_each()) < len(stored_programs()) / 8
