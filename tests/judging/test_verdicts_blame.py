"""Each kind of flaw in an engine or an adapter gets its own verdict."""

from pathlib import Path

import pytest
import verdict_cases

from fsdp_conformance.authoring.catalog import suite_cases

ADAPTERS = Path(__file__).with_name("flawed_adapters.py")


@pytest.fixture
def judge(run_case):
    return lambda adapter, method: run_case(verdict_cases.Cases, f"test_{method}", f"{ADAPTERS}:{adapter}")


def test_wrong_gradient(judge):
    result = judge("WrongGradient", "training")
    assert result.verdict == "fail"
    assert (result.difference.what, result.difference.tensor[:9]) == ("gradient", "layers.0.")
    assert judge("WrongGradient", "process_id").verdict == "pass"


def test_a_missed_should_warns_but_its_crash_is_a_crash(judge):
    assert judge("WrongGradient", "advisable").verdict == "warn"
    assert judge("WrongGradient", "advisable_crash").verdict == "crash"


def test_ddp_trains_correctly_but_fails_sharding(judge, cpu_runner):
    assert judge("PlainDDP", "training").verdict == "pass"
    case = next(case for case in suite_cases() if case.suite == "sharding" and not case.features)
    assert cpu_runner.run(case).verdict == "fail"
    assert judge("PlainDDP", "refusable").verdict == "pass"


@pytest.mark.parametrize(
    ("adapter", "verdict", "words"),
    [
        ("Refuses", "refused", "dropout probability"),
        ("RefusesInStep", "refused", "dropout probability"),
        ("RefusesOnOneRank", "fail", "only rank 1 raised"),
        ("RefusesEverything", "fail", "also fails without the trigger"),
        ("RefusesAfterDamage", "fail", "layers.0.weight"),
        ("RaisesItself", "error", "the adapter's own objection"),
        ("ReturnsTheModel", "error", "shard returned Stack"),
    ],
)
def test_refusals(judge, adapter, verdict, words):
    result = judge(adapter, "refusable")
    assert result.verdict == verdict
    assert words in result.message


def test_a_must_cannot_be_refused(judge):
    assert judge("RefusesEverything", "training").verdict == "fail"


@pytest.mark.parametrize(
    ("method", "missing"),
    [("trio_w3", []), ("marked_feature", ["clipping"]), ("required_feature", ["no-sync"])],
)
def test_what_is_not_claimed_is_unsupported(judge, method, missing):
    result = judge("OnlyInPairs", method)
    assert (result.verdict, result.features) == ("unsupported", missing)


@pytest.mark.parametrize(("isolate", "processes"), [(False, 1), (True, 3)])
def test_only_isolation_takes_new_processes(run_case, isolate, processes):
    results = [run_case(verdict_cases.Cases, "test_process_id", isolate=isolate) for _ in range(3)]
    assert len({result.ranks[0].output for result in results}) == processes


def test_ranks_are_replaced_once_groups_have_piled_up(run_case):
    processes = [run_case(verdict_cases.Cases, "test_leaves_groups").ranks[0].output for _ in range(6)]
    assert 1 < len(set(processes)) < 4
