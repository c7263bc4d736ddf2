"""No green by accident, and no red on a correct engine."""

from pathlib import Path

import own_cases
import pytest

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.authoring.description import describe
from fsdp_conformance.plugin.run_info import spec_clauses
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.expectations import objection
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import Settings

ENGINES = Path(__file__).with_name("engines.py")
INFINITY_NORM, LOAD = "test_infinity_norm_filled_w3", "test_load_between_backward_and_step"


@pytest.fixture
def judge(cpu_runner):
    def judge(adapter, method):
        cpu_runner.use_adapter(adapter if "-" in adapter else f"{ENGINES}:{adapter}")
        (case,) = [case for case in suite_cases() if case.id.endswith(f"::{method}")]
        return cpu_runner.run(case)

    return judge


@pytest.mark.parametrize(
    ("adapter", "verdict", "declared", "words"),
    [
        ("WrongKeyword", "error", False, "TypeError"),
        ("WrongMethod", "error", False, "clip_grad_nrom"),
        ("SlipInAHelper", "error", False, "lenght"),
        ("Slips", "fail", False, "an accidental exception"),
        ("ReadsFreedStorage", "fail", False, "an accidental exception"),
        ("Declared", "refused", True, "not supported"),
        ("Undeclared", "refused", False, "not supported"),
        ("DeclaresAnotherType", "refused", False, "not supported"),
        ("Crashes", "refused", False, "must be a matrix"),
        ("DamagesInForward", "fail", False, "the weights were wrong by then"),
        ("GradientsUnreadable", "pass", False, ""),
        ("StateUnreadable", "fail", False, "only reading the state raises"),
    ],
)
def test_a_refusal_must_be_meant(judge, adapter, verdict, declared, words):
    result = judge(adapter, INFINITY_NORM)
    assert (result.verdict, result.declared) == (verdict, declared) and words in result.message
    assert not result.silent


def test_a_declaration_that_fits_any_crash_is_refused():
    with (
        Runner(Settings(f"{ENGINES}:DeclaresEverything", "cpu")) as runner,
        pytest.raises(SetupError, match="any crash"),
    ):
        runner.machine  # noqa: B018


@pytest.mark.parametrize(
    ("adapter", "verdict"), [("LoadsAPart", "fail"), ("LoadsNothing", "refused"), ("LoadsAll", "refused")]
)
def test_a_refused_load_is_all_or_nothing(judge, adapter, verdict):
    assert judge(adapter, LOAD).verdict == verdict


def test_the_harnesss_own_reading_hides_no_silent_fault(judge):
    result = judge("torch-fsdp1", "test_no_wrong_step_after_an_exception_backward")
    assert (result.verdict, result.silent) == ("fail", True)


@pytest.mark.parametrize("adapter", ["InventsAFeature", "NamesAnUnneededFeature"])
def test_an_adapter_cannot_excuse_itself_from_core(judge, adapter):
    result = judge(adapter, "test_primes_w3")
    assert "core profile cannot be declined" in objection(result, spec_clauses(1), None)


def test_an_engine_without_float16_declines_nothing(judge):
    result = judge("OnlyBfloat16", "test_flow_auto_float16_w2")
    assert (result.verdict, result.features) == ("unsupported", ["float16"])
    assert objection(result, spec_clauses(1), None) is None


def test_master_weights_must_not_pass_through_the_low_precision(judge):
    result = judge("RoundsMasterWeights", "test_flow_auto_bfloat16_w2")
    assert (result.verdict, result.silent) == ("fail", True)


@pytest.mark.parametrize("method", ["test_coroutine", "test_generator", "test_in_a_grid_size_1"])
def test_a_body_that_never_runs_is_an_error(run_case, method):
    result = run_case(own_cases.Unrun, method)
    assert result.verdict == "error" and "would never run" in result.message


def test_a_class_cleanup_can_fail(run_case):
    result = run_case(own_cases.Unrun, "test_class_cleanup")
    assert result.verdict == "fail" and "ZeroDivisionError" in result.message


@pytest.fixture(scope="module", params=["cpu", "sim"])
def on_device(request):
    with Runner(Settings(device=request.param)) as runner:
        yield lambda method: runner.run(describe(own_cases.Random, method))


@pytest.mark.parametrize("layer", ["light", "heavy", "recomputed", "noise"])
def test_models_with_randomness_are_judged(on_device, layer):
    correct, wrong = on_device(f"test_correct_{layer}"), on_device(f"test_large_updates_{layer}")
    assert (correct.verdict, wrong.verdict) == ("pass", "fail"), correct.message
    assert wrong.difference.what == "update of"


def test_dropout_in_attention_is_judged(on_device):
    result = on_device("test_attention")
    assert result.verdict == "pass", result.message


@pytest.mark.parametrize(
    "method", ["test_correct_kernel", "test_large_updates_kernel", "test_wide_tolerance"]
)
def test_what_cannot_be_judged_is_an_error(on_device, method):
    result = on_device(method)
    assert result.verdict == "error" and "randomness" in result.message


def test_a_pending_collective_beside_a_slow_rank_is_no_deadlock(run_case):
    assert run_case(own_cases.Pending, "test_slow").verdict == "pass"
    assert "deadlocked" in run_case(own_cases.Pending, "test_deadlocked").message
