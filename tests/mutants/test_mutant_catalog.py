"""The catalogue is complete, its patches fit the engine, and the command judges honestly."""

import re
from pathlib import Path

import pytest

from fsdp_conformance import Level, Verdict, cli
from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.cli import mutants as command
from fsdp_conformance.mutants import chosen
from fsdp_conformance.mutants.attempts import Pursuit, explanations, load_attempts, save_attempts
from fsdp_conformance.mutants.catalog import entries
from fsdp_conformance.mutants.operators import changes_in, named
from fsdp_conformance.mutants.patch import Patch, engine_file
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.spec.clauses import CLAUSES
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import Settings

REPORTED_KINDS = {
    "activation checkpointing",
    "checkpoint contents",
    "clipping and overflow",
    "collective order or group",
    "frozen parameters",
    "gradient accumulation",
    "gradient reduction or scale",
    "init and buffers",
    "memory retention",
    "mixed precision",
    "multiple forwards or backwards",
    "optimizer state",
    "output hooks",
    "rank-divergent control flow",
    "stale or wrong parameter copy",
    "stream race",
    "tied weights",
}


class ScriptedBench:
    """Gives each case the same verdict."""

    def __init__(self, verdict, unmutated_passes=True):
        self.verdict, self.ran = verdict, []
        self.unmutated_passes = lambda case: unmutated_passes

    def run(self, adapter, case, later=()):
        self.ran.append(case)
        return CaseResult(case.id, case.suite, [], self.verdict, 0.0)


def test_every_binding_clause_has_a_mutant():
    binding = {clause.id for clause in CLAUSES.values() if clause.level is not Level.SHOULD}
    assert binding <= {entry.clause for entry in entries().values() if entry.clause} <= set(CLAUSES)


def test_every_kind_of_reported_bug_has_a_mutant():
    assert {entry.kind for entry in entries().values() if entry.kind} == REPORTED_KINDS


def test_every_patch_changes_the_engine_and_compiles():
    for entry in entries().values():
        for file, source in entry.patch.apply().items():
            assert source != engine_file(file).read_text(), entry.name
            compile(source, f"{entry.name}/{file}", "exec")


def test_every_wait_of_the_engine_is_removed_by_a_mutant():
    wait = re.compile(r"\.(wait_for_compute|block_compute|block_host|wait)\(\)")
    patched = [entry.patch.apply() for entry in entries().values() if entry.clause == "streams.ordered"]
    for file in ("core/gather.py", "core/reduce.py", "core/schedule.py"):
        lines = engine_file(file).read_text().splitlines()
        removed = {
            next(
                n
                for n, (old, new) in enumerate(zip(lines, sources[file].splitlines(), strict=False))
                if old != new
            )
            for sources in patched
            if file in sources
        }
        assert {n for n, line in enumerate(lines) if wait.search(line)} <= removed, file


def test_a_patch_that_no_longer_fits_says_so():
    with pytest.raises(SetupError, match="occurs 0 times"):
        Patch("@ core/reduce.py\n- no_such_text\n+ pass").apply()


@pytest.mark.parametrize(
    ("verdict", "unmutated_passes", "outcome"),
    [
        (Verdict.FAIL, True, "caught"),
        (Verdict.FAIL, False, "survived"),
        (Verdict.PASS, True, "survived"),
        (Verdict.REFUSED, True, "survived"),
        (Verdict.ERROR, True, "not-run"),
        (Verdict.NOT_RUN, True, "not-run"),
    ],
)
def test_what_counts_as_a_catch(verdict, unmutated_passes, outcome):
    bench = ScriptedBench(verdict, unmutated_passes)
    assert chosen.hunt(bench, entries()["sharding_rounds_weights"], suite_cases()).outcome == outcome
    assert {clause.id for case in bench.ran for clause in case.clauses} == {"parity.initial-state"}
    assert (len(bench.ran) == 1) == (outcome == "caught")


@pytest.mark.parametrize(
    ("verdict", "outcome"),
    [(Verdict.WARN, "accepted"), (Verdict.TIMEOUT, "flagged"), (Verdict.NOT_RUN, "not-run")],
)
def test_what_counts_as_a_false_alarm(verdict, outcome):
    variant = entries()["no_prefetch"]
    assert chosen.vet(ScriptedBench(verdict), variant, suite_cases()[:3], lambda: None).outcome == outcome


def test_selection():
    assert {entry.clause for entry in command.select([" Tied.Checkpoint"], quick=False)} == {
        "tied.checkpoint"
    }
    assert {(entry.clause, entry.quick) for entry in command.select(["variants"], quick=True)} == {("", True)}
    with pytest.raises(SetupError, match="Did you mean 'no_prefetch'"):
        command.select(["no_prefech"], quick=False)


def test_a_survivor_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(command, "Bench", lambda *runners: ScriptedBench(Verdict.PASS))
    assert cli.main(["mutants", "sharding_rounds_weights", "--fsdp-device", "cpu"]) == 1
    assert "1 survived" in capsys.readouterr().out


def test_operators_change_code_and_leave_the_rest():
    source = 'N = 1\ndef f(x=2):\n    """é"""\n    if x < 3:\n        raise E(4)\n    g("é", not x)\n'
    changes = list(changes_in("f.py", source))
    assert [change.new for change in changes] == ["(x <= 3)", "(4)", "pass", "(x)"]
    assert changes[-1].apply(source).endswith('g("é", (x))\n')


def test_the_reasons_for_the_reference_engine_name_changes_that_exist():
    root = engine_file("")
    changes = named(
        change
        for path in root.rglob("*.py")
        for change in changes_in(str(path.relative_to(root)), path.read_text())
    )
    assert set() < set(explanations(root.parent / "reports/mutants/reference.toml")) <= set(changes)


def test_attempts_are_stored_for_a_later_run(tmp_path: Path):
    attempts, state = (
        {"a": Pursuit("case (fail)"), "b": Pursuit(passed=["case"])},
        tmp_path / "new" / "s.json",
    )
    save_attempts(state, attempts)
    assert load_attempts(state) == attempts
    state.write_text("[]")
    with pytest.raises(SetupError, match="Delete it"):
        load_attempts(state)


def test_a_refusal_in_a_program_that_is_not_shrunk_is_no_failure():
    adapter = "fsdp_conformance.mutants:everything_at_once"
    (case,) = [case for case in suite_cases() if case.id.endswith("test_as_given")]
    settings = Settings(adapter, given_choices="unused=on_some_ranks", shrinks=False)
    with Runner(settings) as runner:
        assert runner.run(case).verdict is Verdict.REFUSED
