"""`FSDPTest` and `FSDPTestMultiThread` in a user's file, under pytest and without it."""

from pathlib import Path

import pytest
from inner_runs import InnerRun, run_pytest, without_compiler

CASES = Path(__file__).with_name("base_cases.py")
both_bases = pytest.mark.parametrize("base", ["TestProcesses", "TestThreads"])

INLINE = '''
from fsdp_conformance import FSDPTest, FSDPTestMultiThread

class TestProcesses(FSDPTest):
    def test_lines(self):
        self.assertExpectedInline("a\\nb\\nc", """stale""")
        self.assertExpectedInline(str(self.world_size), """stale""")

class TestThreads(FSDPTestMultiThread):
    def test_word(self):
        self.assertExpectedInline("fresh", """stale""")
'''


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return run_pytest(folder, CASES.name, "-rA", "--fsdp-device=cpu", "--fsdp-report=out", files=[CASES])


@both_bases
@pytest.mark.parametrize(
    "method", ["group_is_ready", "ranks_are_apart", "set_up", "large_exchange", "inline", "grid"]
)
def test_passes(outcome, base, method):
    assert outcome.verdicts[f"{base}::test_{method}"] == "pass"
    assert f"PASSED base_cases.py::{base}::test_{method}" in outcome.output


@both_bases
@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("tear_down", "ValueError: from tearDown"),
        ("wrong_inline", "'4' != '3'"),
        ("wrong_cell", "(a=2, b=3)"),
        ("plain_assert", "assert (1 + 7) == 7"),
        ("root_cause", "KeyError: 'the root cause'"),
    ],
)
def test_fails_and_says_why(outcome, base, method, words):
    case = outcome.cases[f"{base}::test_{method}"]
    assert case["verdict"] == "fail"
    assert words in case["message"]
    assert f"FAILED base_cases.py::{base}::test_{method}" in outcome.output
    assert outcome.status == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize(
    "name",
    [
        "TestProcesses::test_expanded_{}",
        "TestThreads::test_expanded_{}",
        "TestProcessClasses_{}::test_sum",
        "TestThreadClasses_{}::test_sum",
    ],
)
def test_world_size_as_a_parameter(outcome, name):
    cases = [outcome.cases[name.format(index)] for index in (0, 1)]
    assert [(case["world_size"], case["verdict"]) for case in cases] == [(1, "pass"), (3, "pass")]


def test_world_size_as_a_property(outcome):
    assert outcome.verdicts["TestSizeAsProperty::test_sum"] == "pass"


@both_bases
def test_every_failed_subtest_is_shown(outcome, base):
    culprit, other = outcome.cases[f"{base}::test_sub_tests"]["ranks"]
    assert (culprit["rank"], other["state"]) == (1, "passed")
    assert [f"(number={n})" in culprit["traceback"] for n in range(4)] == [False, True, False, True]


@both_bases
def test_root_cause_comes_first(outcome, base):
    first, second = outcome.cases[f"{base}::test_root_cause"]["ranks"]
    assert (first["rank"], first["state"], second["state"]) == (1, "raised", "stopped")
    assert first["traceback"].splitlines()[1].endswith("in test_root_cause")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("TestProcesses::test_skip_on_one_rank", "rank 1 would rather not"),
        ("TestThreads::test_skip_on_one_rank", "rank 1 would rather not"),
        ("TestProcesses::test_needs_devices", "needs 2 accelerator"),
        ("TestThreads::test_needs_devices", "needs 2 accelerator"),
        ("TestProcesses::test_pytest_skip", "in pytest's way"),
        ("TestProcesses::test_decorated_skip", "by decorator"),
    ],
)
def test_a_skip_is_not_run(outcome, name, reason):
    assert outcome.verdicts[name] == "not-run"
    assert reason in outcome.cases[name]["message"]
    assert any(line.startswith("SKIPPED") and reason in line for line in outcome.output.splitlines())


def test_expected_failure(outcome):
    assert "XFAIL base_cases.py::TestProcesses::test_expected_failure" in outcome.output


def test_output_and_warnings_reach_pytest(outcome):
    for rank in (0, 1):
        assert f"[rank {rank}] printed on {rank}" in outcome.output
        assert f"[rank {rank}] complained on {rank}" in outcome.output
        for base in ("TestProcesses", "TestThreads"):
            assert f"FutureWarning: warned on {rank} of {base}" in outcome.output


@pytest.mark.parametrize("command", [("-m", "unittest", "base_cases"), ("base_cases.py",)], ids=" ".join)
def test_without_pytest(tmp_path, command):
    chosen = [word for name in ("group_is_ready", "plain_assert", "needs_devices") for word in ("-k", name)]
    outcome = InnerRun(tmp_path, *command, *chosen, files=[CASES], **without_compiler(tmp_path)).finish()
    assert "Ran 6 tests" in outcome.output
    assert "FAILED (failures=2, skipped=2)" in outcome.output
    assert "assert (1 + 7) == 7" in outcome.output
    assert not list((tmp_path / "tmp").iterdir())


def test_accepting_inline_expectations(tmp_path):
    file = tmp_path / "test_inline.py"
    file.write_text(INLINE)
    outcome = run_pytest(tmp_path, "--fsdp-device=cpu", EXPECTTEST_ACCEPT="1")
    assert outcome.status == 0, outcome.output
    expected = INLINE
    for accepted in ("\\\na\nb\nc", "2", "fresh"):
        expected = expected.replace("stale", accepted, 1)
    assert file.read_text() == expected
    assert not (tmp_path / "reports").exists()
