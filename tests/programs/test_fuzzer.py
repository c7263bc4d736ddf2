import subprocess
import sys
from itertools import islice
from types import SimpleNamespace

import pytest

from fsdp_conformance.cli import main
from fsdp_conformance.programs.program import Program
from fsdp_conformance.programs.rows import Offer
from fsdp_conformance.ranks.fuzzing import Search, draw_programs
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.settings import Settings

#: Each needs something that the simplest program lacks: mutant -> the factors of its smallest form.
MUTANTS = {
    "clipping_uses_the_local_norm": {"clip"},
    "scalar_gradients_are_summed": {"extra"},
    "deferred_sum_is_a_mean": {"defer"},
}


@pytest.fixture(scope="module")
def runner():
    with Runner(Settings(device="sim")) as started:
        yield started


def test_nothing_unclaimed_is_drawn():
    rows = SimpleNamespace(offer=Offer(frozenset(), has_device=False, world_sizes={2}))
    drawn = list(islice(draw_programs(SimpleNamespace(rows=rows, settings=Settings())), 100))
    assert {choice.factor for program in drawn for choice in program} >= {"extra", "units", "zero"}
    assert not any(choice.needs or choice.api for program in drawn for choice in program)
    assert {program.world_size for program in drawn} == {2}


def test_a_seeded_run_finds_nothing_in_the_reference(runner):
    runner.use_adapter("reference")
    search = Search(runner, islice(draw_programs(runner), 6), seconds=600)
    assert list(search.findings()) == []
    assert search.verdicts == {Verdict.PASS: 6}


def test_one_sensitive_row_does_not_fail_an_input_gradient(runner):
    runner.use_adapter("reference")
    program = Program.parse(
        "frozen=teacher inputs=gradient mesh=sequence passes=separate precision=raw_inputs recompute=around "
        "route=twice unused=never"
    )
    search = Search(runner, iter([program]), seconds=600)
    assert (list(search.findings()), search.verdicts) == ([], {Verdict.PASS: 1})


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("mutant", MUTANTS)
def test_mutants_are_found_and_shrunk(runner, mutant):
    runner.use_adapter(f"fsdp_conformance.mutants:{mutant}")
    finding = next(Search(runner, draw_programs(runner), seconds=600).findings())
    assert {choice.factor for choice in finding.program} == MUTANTS[mutant]


def test_a_finding_is_a_test_file_that_fails_by_its_own_command(tmp_path, capsys):
    arguments = ["--fsdp-impl", "fsdp_conformance.mutants:last_rank_weighs_less", "--fsdp-device", "cpu"]
    program = Program.parse("mesh=three zero=in_place sizes=4")
    assert main(["fuzz", *arguments, "--program", str(program), "--output", str(tmp_path)]) == 1
    (file,) = tmp_path.iterdir()
    assert str(file) in capsys.readouterr().out
    assert 'run_program("mesh=three")' in file.read_text()
    command = [sys.executable, "-m", "pytest", str(file), *arguments]
    repeated = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert repeated.returncode == 1 and "differs from the oracle" in repeated.stdout


def test_a_known_cause_is_no_finding(tmp_path, capsys):
    known = tmp_path / "known.toml"
    known.write_text('format = 1\n[[expect]]\ncause = "clip=*"\nverdict = "fail"\nreason = "A local norm."')
    engine = ["--fsdp-impl", "fsdp_conformance.mutants:clipping_uses_the_local_norm", "--fsdp-device", "cpu"]
    search = ["--program", "zero=in_place", "--fsdp-with", "clip=two", "--output", str(tmp_path / "found")]
    assert main(["fuzz", *engine, *search, "--fsdp-expect", str(known)]) == 0
    assert "1 programs (1 fail); 0 finding(s)" in capsys.readouterr().out


def test_an_unusable_folder_is_noticed_before_the_search(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["fuzz", "--output", str(tmp_path / "file" / "below")]) == 2
    assert "Choose another --output" in capsys.readouterr().err
