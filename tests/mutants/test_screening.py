"""Changes that share a run get the outcomes that they would get alone, from far fewer runs."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fsdp_conformance import Program, Verdict
from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.mutants.attempts import Pursuit, explanations
from fsdp_conformance.mutants.package import Package
from fsdp_conformance.mutants.reach import Reach, Statement
from fsdp_conformance.mutants.screening import Screening
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.files import write_json
from fsdp_conformance.report.results import Cause
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import Settings

CALLS = [f"call_{letter}()" for letter in "abcdefghijkl"]
CASES = suite_cases()[:120]
IDS = [case.id for case in CASES]


class ScriptedRunner:
    """`verdict_of` gets the letters of the calls that the changes have dropped, and the case's number."""

    machines, settings = (), Settings()

    def __init__(self, verdict_of):
        self.verdict_of, self.runs = verdict_of, 0

    def use_adapter(self, adapter, files):
        self.dropped = {call[5] for call in CALLS if call not in files[0][1]}

    def plan(self, cases):
        assert cases

    def run(self, case):
        self.runs += 1
        self.timeout = self.settings.timeout * case.slowness
        verdict = self.verdict_of(self.dropped, IDS.index(case.id))
        return SimpleNamespace(verdict=verdict or Verdict.PASS, message="")


def package_in(folder, older=()):
    source, reach = folder / "engine.py", folder / "reach.json"
    source.write_text("def step():\n" + "".join(f"    {call}\n" for call in CALLS))
    statements = [Statement(2 + n, "step", False, list(range(len(CASES)))) for n in range(len(CALLS))]
    write_json(reach, Reach(str(source), IDS, {"engine.py": statements}))
    results = [replace(Runner.blank_result(case), verdict=Verdict.PASS) for case in CASES]
    return Package(str(source), reach, SimpleNamespace(cases=results), older)


def older_version(folder, **replaced):
    folder.mkdir()
    lines = [replaced.get(call[5], call) for call in CALLS]
    (folder / "engine.py").write_text("def step():\n" + "".join(f"    {line}\n" for line in lines))
    return folder


def screen(folder, verdict_of, explained="", runner=None):
    package = package_in(folder)
    changes, runner = package.sample(0), runner or ScriptedRunner(verdict_of)
    attempts = {name: Pursuit() for name in changes}
    screening = Screening(package, runner, changes, attempts, CASES)
    for name in changes:
        screening.try_alone(name)
    for group in screening.groups(list(changes)):
        list(screening.try_together(group))
    outcomes = {}
    for name, attempt in attempts.items():
        letter = changes[name].old[5]
        if letter not in explained and attempt.shared and not attempt.caught_by:
            assert attempt.outcome(IDS) == "undecided"
            list(screening.try_apart(name))
        outcomes[letter] = attempt.outcome(IDS, "equivalent" * (letter in explained))
    assert "undecided" not in outcomes.values()
    return {letter for letter, outcome in outcomes.items() if outcome == "caught"}, runner.runs


def test_late_catches_are_traced_to_their_changes(tmp_path):
    def verdict_of(dropped, case):
        return Verdict.FAIL if "a" in dropped or (case == 30 and dropped & {"c", "k"}) else None

    caught, runs = screen(tmp_path, verdict_of, explained="bdefghijl")
    assert caught == {"a", "c", "k"}
    assert runs < len(CALLS) * len(CASES) / 4


def test_a_change_that_another_hides_is_caught_alone(tmp_path):
    def verdict_of(dropped, case):
        return Verdict.FAIL if case == 30 and "c" in dropped and "k" not in dropped else None

    assert screen(tmp_path, verdict_of)[0] == {"c"}


def test_what_fails_only_together_is_no_catch(tmp_path):
    assert screen(tmp_path, lambda dropped, case: {"b", "f"} <= dropped and Verdict.FAIL)[0] == set()


@pytest.mark.parametrize("spoilt", [2, 30])
def test_an_error_is_no_catch_and_hides_none(tmp_path, spoilt):
    def verdict_of(dropped, case):
        if case == spoilt and "b" in dropped:
            return Verdict.ERROR
        return Verdict.CRASH if case == spoilt and "g" in dropped else None

    assert screen(tmp_path, verdict_of)[0] == {"g"}


def test_a_change_that_loops_waits_out_one_timeout_and_a_slow_one_is_no_catch(tmp_path):
    waits = []

    def verdict_of(dropped, case):
        if (case == 30 and "c" in dropped) or (case == 40 and "k" in dropped and runner.timeout < 30):
            waits.append(runner.timeout)
            return Verdict.TIMEOUT
        return None

    runner = ScriptedRunner(verdict_of)
    assert screen(tmp_path, verdict_of, runner=runner)[0] == {"c"}
    assert len(waits) > 3
    assert sum(wait >= Settings().timeout for wait in waits) == 1


def test_several_older_versions_undo_each_place_once(tmp_path):
    older = [
        older_version(tmp_path / "1", b="print(1)", h="print(2)"),
        older_version(tmp_path / "2", b="print(3)", e="print(4)"),
    ]
    assert sorted(change.old[5] for change in package_in(tmp_path, older).sample(0).values()) == [
        "b",
        "e",
        "h",
    ]


@pytest.mark.parametrize(
    ("error", "failing", "is_caught"),
    [("AttributeError", 0, False), ("AttributeError", 5, True), ("RuntimeError", 0, True)],
)
def test_older_code_that_no_longer_fits_is_no_catch(tmp_path, error, failing, is_caught):
    package = package_in(tmp_path, [older_version(tmp_path / "1", b="print(1)")])
    runner = ScriptedRunner(lambda dropped, case: runner.runs > failing and Verdict.FAIL)
    runner.raised_types = (f"builtins.{error}",)
    (name,) = changes = package.sample(0)
    screening = Screening(package, runner, changes, attempts := {name: Pursuit()}, CASES)
    with nullcontext() if is_caught else pytest.raises(SetupError, match="does not fit"):
        screening.try_alone(name)
    assert bool(attempts[name].caught_by) == is_caught


def test_a_program_with_a_known_cause_still_catches_without_it(tmp_path):
    package = package_in(tmp_path)
    program = Program.parse("offload=on clip=two route=twice mesh=four", "row_1")
    rows = [replace(case, program=program) for case in CASES[:2]]
    for row, cause in zip(rows, (["clip=two", "offload=on"], ["mesh=four"]), strict=True):
        package.sound[row.id].causes = [Cause(cause, Verdict.FAIL, "")]
    verdicts = iter([Verdict.PASS, Verdict.FAIL])
    runner = SimpleNamespace(plan=list, run=lambda case: SimpleNamespace(verdict=next(verdicts)))
    first, second = package.steered(rows, runner)
    assert len(first.program.choices) == 3 and not {"clip=two", "offload=on"} <= first.program.choices
    assert first.row is None and second.world_size == 2
    assert package.sound.keys() & {first.id, second.id} == {first.id}


def test_a_choice_that_one_program_had_to_leave_out_is_kept_by_the_next(tmp_path):
    package = package_in(tmp_path)
    program = Program.parse("offload=on clip=two route=twice", "row_1")
    rows = [replace(case, program=program) for case in CASES[:2]]
    for row in rows:
        package.sound[row.id].causes = [Cause(["clip=two", "offload=on"], Verdict.FAIL, "")]
    runner = SimpleNamespace(plan=list, run=lambda case: SimpleNamespace(verdict=Verdict.PASS))
    kept = [row.program.choices for row in package.steered(rows, runner)]
    assert kept[0] | kept[1] == program.choices


def test_a_reason_counts_only_after_all_the_cases():
    assert Pursuit(passed=["a"]).outcome(["a", "b"], "equivalent") == "undecided"
    assert Pursuit(passed=["a", "b"]).outcome(["a", "b"], "equivalent") == "equivalent"
    assert Pursuit(caught_by="a").outcome(["a", "b"], "equivalent") == "caught"


@pytest.mark.parametrize(
    "text", ['[caught]\na = "It is."', '[equivalent]\na = " "', 'a = "No table."', "[oops"]
)
def test_a_bad_file_of_reasons_is_refused(tmp_path, text):
    (tmp_path / "reasons.toml").write_text(text)
    with pytest.raises(SetupError, match=r"reasons\.toml"):
        explanations(tmp_path / "reasons.toml")


@pytest.mark.parametrize("text", ["", "[]", '{"package": "json", "cases": [], "files": {"a.py": [{}]}}'])
def test_a_damaged_reach_file_is_refused(tmp_path, text):
    (tmp_path / "reach.json").write_text(text)
    with pytest.raises(SetupError, match=r"reach\.json is not what .* Run that again"):
        Package("json", tmp_path / "reach.json", SimpleNamespace(cases=[]))
