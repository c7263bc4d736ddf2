"""Hand-written scenarios in set-ups that they did not ask for."""

from dataclasses import replace

import pytest
import torch

from fsdp_conformance import NotRun, Precision, Program, Verdict
from fsdp_conformance.authoring import scenarios
from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.judging.attempt import Attempt, Raised, RankStatus
from fsdp_conformance.models import MLP, ConvNet
from fsdp_conformance.observe.records import Notes
from fsdp_conformance.programs.overlay import SETUPS, overlaid
from fsdp_conformance.programs.rows import Offer
from fsdp_conformance.ranks.programs import ProgramJudge, rows_for
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.trial.settings import Settings

PORTIONS = [case for case in suite_cases() if case.portion]
LOW = Program.parse("offload=on precision=bfloat16")


def all_rides(strength):
    return [ride for case in PORTIONS for ride in scenarios.rides(case.portion, strength)]


def test_a_case_that_only_trains_needs_no_mark_and_one_that_asserts_does():
    words = {ride.word for ride in all_rides(3)}
    assert "scenario=accumulation.test_count_changes_between_steps" in words
    assert "scenario=scale.test_every_element_finds_its_place_many_units" in words
    assert not any("test_padding_never_shows" in word or "test_synced_sum" in word for word in words)


def test_strength_three_has_every_setup_and_the_default_has_one_rank_and_one_other():
    def setups(strength):
        return [ride.setup for ride in all_rides(strength) if "test_count_changes" in ride.word]

    assert setups(3) == list(SETUPS)
    assert [setup["mesh"] == "one" for setup in setups(2)] == [True, False]


def test_a_scenario_that_starts_its_own_backward_meets_no_loss_scaler():
    setups = [ride.setup for ride in all_rides(3) if "test_head_is_called_apart" in ride.word]
    assert setups == [setup for setup in SETUPS if not setup["scaling"]]


def test_the_scenarios_own_settings_stand():
    own = Precision(torch.float16)
    assert overlaid({}, LOW, MLP) == {"offload": True, "precision": Precision(torch.bfloat16)}
    assert overlaid({"precision": own}, LOW, MLP) == {"offload": True, "precision": own}
    assert overlaid({}, LOW, ConvNet) == {"offload": True}
    with pytest.raises(NotRun, match="its own mesh"):
        overlaid({"replicas": 3}, Program.parse("mesh=hybrid"), MLP)


def test_a_fault_that_takes_a_scenario_and_a_setup_is_named_by_both(monkeypatch):
    scenario = next(case for case in suite_cases() if "finds_its_place_many_tensors" in case.id)
    ride = scenarios.Ride(replace(scenario, world_size=2), LOW)
    monkeypatch.setattr(scenarios, "rides", lambda *_: [ride])
    with Runner(Settings("fsdp_conformance.mutants:only_64_tensors_are_cast", "sim")) as runner:
        result = runner.run(PORTIONS[0])
    assert (result.verdict, [c.choices for c in result.causes]) == (
        "fail",
        [["precision=bfloat16", ride.word]],
    )


@pytest.mark.parametrize("is_alike", [True, False])
def test_a_setups_fault_hides_a_scenarios_only_if_their_errors_are_alike(monkeypatch, is_alike):
    def play(case, trigger=None, program="", **fields):
        is_own = case.program is None and not is_alike
        error = Raised(0, Verdict.FAIL, "KeyError: 'lost'" if is_own else "ValueError: a known fault")
        return Attempt([0], [error] * ("offload=on" in program))
        yield

    ride = next(ride for ride in all_rides(2) if ride.setup == LOW)
    monkeypatch.setattr(scenarios, "rides", lambda *_: [ride])
    judge = ProgramJudge(play, Settings(), rows_for(Settings(), Offer()))
    with pytest.raises(StopIteration) as end:
        next(judge.evaluate_scenarios(PORTIONS[0], Runner.blank_result(PORTIONS[0]), lambda _: True))
    (cause,) = end.value.value.causes
    assert cause.choices == ["offload=on", *[ride.word] * (not is_alike)]


def test_a_monitor_that_the_simplest_program_fails_hides_no_wrong_number():
    def play(case, trigger=None, program="", oracle_only=False):
        if "offload=on" in program:
            return Attempt([0], [Raised(0, Verdict.FAIL, "a wrong gradient", silent=True)])
        status = RankStatus(0, True, {}, (), Notes(matched_oracle=True))
        too_much = Raised(0, Verdict.FAIL, "too much traffic", silent=True)
        return Attempt([0], [too_much] * (not oracle_only), {0: status})
        yield

    case = replace(next(case for case in suite_cases() if case.row), program=LOW)
    judge = ProgramJudge(play, Settings(), rows_for(Settings(), Offer()))
    with pytest.raises(StopIteration) as end:
        next(judge.evaluate(case, Runner.blank_result(case)))
    found = {cause.message: cause.choices for cause in end.value.value[0].causes}
    assert found == {"too much traffic": [], "a wrong gradient": ["offload=on"]}
