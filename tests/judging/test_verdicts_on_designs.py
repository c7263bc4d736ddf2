"""A legitimate design gets no false failure, and an engine that shards nothing still fails."""

from pathlib import Path

import pytest
from fsdp_conformance.suites import test_autograd, test_optimizer, test_parity, test_sharding

from fsdp_conformance.report.standing import has_excuse

DESIGNS = Path(__file__).with_name("designs.py")
SHARDING = test_sharding.TestSharding, "test_parameters_nested_w2"


def test_reused_gather_buffers_pass_and_no_sharding_fails(run_case):
    names = ("ReusesBuffers", "ShardsNothing")
    assert [run_case(*SHARDING, f"{DESIGNS}:{name}").verdict for name in names] == ["pass", "fail"]


@pytest.mark.slow
def test_reused_gather_buffers_pass_with_a_single_unit_too(run_case):
    methods = ("test_parameters_root_w4", "test_gradients_root_w4", "test_gradients_nested_w4")
    results = [run_case(SHARDING[0], method, f"{DESIGNS}:ReusesBuffers") for method in methods]
    assert [result.message for result in results if result.verdict != "pass"] == []


def test_an_engine_with_limits_is_judged_within_them(run_case):
    fitted, ruled_out = (
        run_case(test_parity.TestParity, method, f"{DESIGNS}:Limited")
        for method in ("test_training_transformer_nested_w2", "test_every_module_a_unit_w2")
    )
    assert fitted.verdict == "pass", fitted.message
    assert (ruled_out.verdict, ruled_out.features) == ("unsupported", ["no-nested-units"])
    assert has_excuse(ruled_out)


def test_a_missing_operator_fails_only_the_cases_about_optimizers(run_case):
    adapter = f"{DESIGNS}:LacksAnOperator"
    about_it = run_case(test_optimizer.TestOptimizer, "test_scheduler_adamw_w2", adapter)
    other = run_case(test_sharding.TestSharding, "test_optimizer_state_w2", adapter)
    assert (about_it.verdict, other.verdict) == ("fail", "not-run")
    assert all("needs the operator aten.lerp_" in result.message for result in (about_it, other))


def test_an_engine_for_batched_steps_alone_is_judged_once_it_says_so(run_case):
    silent, declared = (
        run_case(test_parity.TestParity, "test_training_mlp_nested_w2", f"{DESIGNS}:{name}")
        for name in ("StepsInBatches", "DeclaresBatchedSteps")
    )
    assert (silent.verdict, declared.verdict) == ("not-run", "pass"), declared.message
    assert "needs the operator" in silent.message


def test_an_engine_may_refuse_inside_a_backward_that_the_case_starts(run_case):
    method = "test_loss_uses_the_inputs_gradient_first"
    result = run_case(test_autograd.TestAutograd, method, f"{DESIGNS}:OwnsEveryBackward")
    assert (result.verdict, "call backward on the engine" in result.message) == ("refused", True)
