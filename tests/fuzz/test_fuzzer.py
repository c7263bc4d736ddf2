import ast
import subprocess
import sys
from dataclasses import replace

import hypothesis
import pytest

from fsdp_conformance.cli import main
from fsdp_conformance.fuzz.program import Action, Program
from fsdp_conformance.fuzz.search import Search
from fsdp_conformance.fuzz.source import write_source
from fsdp_conformance.fuzz.strategies import programs
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.settings import Settings
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.spec.verdicts import Verdict

PLAIN = Program(world_size=2, width=3, hidden=(2, 2), units=("parts.0",), actions=())
QUICK = hypothesis.settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
#: Each needs something that the simplest program lacks: mutant -> the traits of its smallest form.
MUTANTS = {
    "last_rank_weighs_less": set(),
    "second_local_microbatch_replaces_first": {"accumulate", "accumulate flag"},
    "clipping_uses_the_local_norm": {"clip"},
    "scalar_gradients_are_summed": {"extra"},
    "offloaded_gradient_is_replaced": {"offload", "accumulate"},
    "replicas_are_not_averaged": {"replicas"},
}


@pytest.fixture(scope="module")
def runner():
    with Runner(Settings(device="sim")) as started:
        yield started


@QUICK
@hypothesis.given(programs({feature.value for feature in Feature}, [2, 3], True))
def test_every_program_is_valid_python(program):
    ast.parse(write_source(program))


@QUICK
@hypothesis.given(programs(set(), [2], True))
def test_nothing_unclaimed_is_drawn(program):
    assert program.traits() <= {"extra", "adamw", "accumulate", "read", "zero", "zero flag"}


@pytest.mark.parametrize(
    ("change", "refusable"),
    [
        ({}, False),
        ({"frozen": ("parts.0",)}, False),
        ({"frozen": ("parts.1",)}, True),
        ({"tie": ("stem.weight", "head.weight")}, False),
        ({"tie": ("stem.weight", "parts.0.mix.weight")}, True),
        ({"checkpoint": "FULL", "actions": (Action("save"), Action("load"))}, False),
        ({"checkpoint": "FULL", "actions": (Action("save"), Action("evaluate"), Action("load"))}, True),
    ],
)
def test_only_what_the_spec_lets_an_engine_refuse_is_refusable(change, refusable):
    assert ("CORRECT_OR_REFUSED" in write_source(replace(PLAIN, **change))) == refusable


def test_a_seeded_run_finds_nothing_in_the_reference(runner):
    runner.use_adapter("reference")
    search = Search(runner, seconds=600, shrink_seconds=60, examples=60)
    assert search.next_finding() is None
    assert search.verdicts[Verdict.PASS] >= 50


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("mutant", MUTANTS)
def test_mutants_are_found_and_shrunk(runner, mutant):
    runner.use_adapter(f"fsdp_conformance.mutants:{mutant}")
    finding = Search(runner, seconds=600, shrink_seconds=300).next_finding()
    assert finding is not None
    assert finding.program.traits() == MUTANTS[mutant]
    assert len(write_source(finding.program).splitlines()) <= 20


def test_a_finding_is_a_test_file_that_fails_by_its_own_command(tmp_path, capsys):
    arguments = ["--fsdp-impl", "fsdp_conformance.mutants:last_rank_weighs_less", "--fsdp-device", "cpu"]
    assert main(["fuzz", *arguments, "--findings", "1", "--output", str(tmp_path)]) == 1
    (file,) = tmp_path.iterdir()
    assert str(file) in capsys.readouterr().out
    assert "world_size = 3" in file.read_text()
    command = [sys.executable, "-m", "pytest", str(file), *arguments]
    repeated = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert repeated.returncode == 1 and "differs from the oracle" in repeated.stdout


def test_an_unusable_folder_is_noticed_before_the_search(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["fuzz", "--output", str(tmp_path / "file" / "below")]) == 2
    assert "Choose another --output" in capsys.readouterr().err
