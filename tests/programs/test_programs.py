"""Covering, shrinking and going on past a cause, with made-up engines and no ranks."""

from itertools import combinations

import pytest

from fsdp_conformance.programs.covering import APIS
from fsdp_conformance.programs.exploration import Exploration, Explorer, Knowledge
from fsdp_conformance.programs.factors import CHOICES
from fsdp_conformance.programs.own_model import adapted, given_program
from fsdp_conformance.programs.program import Program, compatible, pairs_of
from fsdp_conformance.programs.rows import Offer, Rows, stored_programs
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.spec.verdicts import Verdict

ROW = Program.parse("clip=two extra=tiny hooks=forward mesh=three offload=on optimizer=adamw zero=discard")


def explore(*faults, programs=(ROW,), suspects=()):
    def run(program, as_refusal):
        runs.append(program)
        fails = any(set(fault.split()) <= program.spelled_out for fault in faults)
        return CaseResult("", "", [], Verdict.FAIL if fails else Verdict.PASS, 0, silent=True)
        yield

    runs, found, explorer = [], Exploration(), Explorer(run, Knowledge(suspects))
    for program in programs:
        list(explorer.explore(program, pairs_of(program), found))
    return found, runs


EVERYTHING = Offer().features
OFFERS = {
    "everything": Offer(),
    "fsdp2": Offer(EVERYTHING - {Feature.FSDP1_API.value}),
    "fsdp1 on the CPU": Offer(EVERYTHING - {Feature.FSDP2_API.value}, has_device=False),
    "no API": Offer(EVERYTHING - APIS, world_sizes={2, 4}),
    "core": Offer(frozenset()),
}


def programs_of(rows, strength=2, failing=()):
    numbers = [n for n in range(1, len(stored_programs()) + 1) if (rows.strength(n) or 9) <= strength]
    triples = [program for n in numbers if strength > 2 for program in rows.triples(n, failing)]
    return [program for number in numbers for program, _ in rows.programs(number)] + triples


@pytest.mark.parametrize("offer", OFFERS.values(), ids=OFFERS)
def test_the_rows_have_every_pair_that_an_adapter_claims_and_nothing_else(offer):
    programs = programs_of(Rows(offer, Program(), for_own_model=False))
    assert all(offer.admitted(program) == program == Program.parse(str(program)) for program in programs)
    pairs = [Program(frozenset(pair)) for pair in combinations(sorted(CHOICES), 2) if compatible(*pair)]
    possible = {tuple(pair.words) for pair in pairs if offer.admitted(pair) == pair}
    assert set().union(*map(pairs_of, programs)) == possible


def test_a_pair_that_meets_only_where_nothing_is_sharded_does_not_count():
    unsharded = {"mesh=one", "mesh=replicas", "reshard=no_shard"}
    sharded = set().union(*(pairs_of(row) for row in stored_programs() if not row.choices & unsharded))
    every = set().union(*map(pairs_of, stored_programs()))
    assert all(unsharded.intersection(pair) for pair in every - sharded)


def test_fewer_claims_take_fewer_rows():
    assert len(programs_of(Rows(OFFERS["core"], Program(), False))) < len(stored_programs()) / 5


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_strength_three_covers_every_triple():
    offer = OFFERS["fsdp2"]
    programs = programs_of(Rows(offer, Program(), False), 3)
    covered = {triple for program in programs for triple in combinations(sorted(program.choices), 3)}
    pairs = set().union(*map(pairs_of, programs))
    assert covered == {t for t in combinations(sorted(CHOICES), 3) if pairs.issuperset(combinations(t, 2))}


def test_a_failing_pair_hides_only_the_triples_that_hold_it():
    failing = [Program.parse("mesh=three units=root"), Program.parse("optimizer=adamw")]
    programs = programs_of(Rows(OFFERS["core"], Program(), False), 3, failing)

    def triples_of(programs):
        return {frozenset(t) for program in programs for t in combinations(program.choices, 3)}

    def is_clear(choices):
        return not any(cause.choices <= choices for cause in failing)

    judged = triples_of(program for program in programs if is_clear(program.choices))
    assert judged == set(filter(is_clear, triples_of(programs_of(Rows(OFFERS["core"], Program(), False), 3))))


def test_only_an_expected_cause_that_fails_is_kept_out_of_the_triples():
    explorer = Explorer(with_two_errors, Knowledge(["offload=* units=root", "clip=* units=root"]))
    with pytest.raises(StopIteration) as ending:
        next(explorer.failing_suspects(CHOICES))
    assert ending.value.value == [Program.parse("offload=on units=root")]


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


def with_two_errors(program, as_refusal):
    is_new = {"offload=on", "clip=two"} <= program.choices
    message = "KeyError: 'lost'" if is_new else "ValueError: a known fault"
    return CaseResult("", "", [], Verdict.FAIL if program["offload"] else Verdict.PASS, 0, message)
    yield


@pytest.mark.parametrize("suspects", [[], ["offload=*"]])
def test_shrinking_does_not_slide_to_another_error(suspects):
    list(Explorer(with_two_errors, Knowledge(suspects)).explore(ROW, pairs_of(ROW), found := Exploration()))
    assert found.causes[Program.parse("clip=two offload=on")].message == "KeyError: 'lost'"


@pytest.mark.parametrize("suspects", [[], ["offload=on"]])
def test_a_choice_that_always_fails_does_not_hide_an_earlier_error(suspects):
    explorer = Explorer(with_two_errors, Knowledge(suspects))
    for program in (Program.parse("offload=on units=root"), ROW):
        list(explorer.explore(program, pairs_of(program), found := Exploration()))
    assert sorted(map(str, found.causes)) == ["clip=two offload=on", "offload=on"]


@pytest.mark.parametrize("is_early", [True, False])
def test_shrinking_leaves_out_the_later_monitors_only_if_they_played_no_part(is_early):
    def run(program, as_refusal, is_whole=True):
        (whole if is_whole else partial).append(program)
        fails = program["offload"] and (is_whole or is_early)
        known.early_failures.update([program] if fails and is_early else [])
        return CaseResult("", "", [], Verdict.FAIL if fails else Verdict.PASS, 0, silent=True)
        yield

    whole, partial, known = [], [], Knowledge()
    explorer = Explorer(run, known, lambda program: run(program, False, is_whole=False))
    list(explorer.explore(ROW, pairs_of(ROW), found := Exploration()))
    assert list(map(str, found.causes)) == ["offload=on"] and bool(partial) == is_early
    assert found.passed and all(program in whole for program, _ in found.passed)


def test_only_pytorchs_engines_get_the_pairs_that_its_tools_fail():
    pair = ("checkpoint=dcp_flat", "refreeze=freeze")
    for owns_tools in (False, True):
        rows = Rows(Offer(owns_tools=owns_tools), Program(), False)
        assert any(pair in pairs_of(program) for program in programs_of(rows)) == owns_tools


@pytest.mark.parametrize("suspects", [(), ("unused=*",)])
def test_a_hang_is_not_shrunk_to_a_refusal(suspects):
    def run(program, as_refusal):
        verdict = Verdict.PASS
        if "unused=on_some_ranks" in program.choices:
            refusal = Verdict.REFUSED if as_refusal else Verdict.FAIL
            verdict = Verdict.TIMEOUT if "mesh=three" in program.choices else refusal
        return CaseResult("", "", [], verdict, 0, "the ranks differ", silent=False)
        yield

    program, found = Program.parse("clip=two mesh=three offload=on unused=on_some_ranks"), Exploration()
    list(Explorer(run, Knowledge(suspects)).explore(program, pairs_of(program), found))
    assert found.causes[Program.parse("mesh=three unused=on_some_ranks")].verdict is Verdict.TIMEOUT


def test_a_known_cause_is_not_shrunk_again():
    other = Program.parse("offload=on route=twice units=root")
    _, runs = explore("offload=on", programs=(ROW, other))
    assert [str(program) for program in runs if program["route"]] == ["route=twice units=root", str(other)]


@pytest.mark.parametrize("name", ["clip=two mesh=three", "CLIP=* mesh=three"])
def test_an_expected_cause_is_not_shrunk_from_a_whole_program(name):
    found, runs = explore("clip=two mesh=three", suspects=[name])
    assert [str(cause) for cause in found.causes] == ["clip=two mesh=three"]
    assert len(runs) < len(explore("clip=two mesh=three")[1]) and (ROW in runs) == ("*" in name)


def test_an_expected_cause_that_has_been_fixed_hides_nothing():
    found, runs = explore("offload=on", suspects=["clip=* mesh=three"])
    assert [str(cause) for cause in found.causes] == ["offload=on"] and ROW in runs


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
    programs = programs_of(Rows(Offer(), Program(), False), 1)
    assert set().union(*(program.choices for program in programs)) == set(filter(is_admitted, CHOICES))
    assert len(programs) < len(stored_programs()) / 8


def is_admitted(name):
    return Offer().admitted(Program.parse(name)).choices
