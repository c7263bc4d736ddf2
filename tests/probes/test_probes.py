import json
from pathlib import Path

import pytest

from fsdp_conformance import Change, cli, torch_has
from fsdp_conformance.cli import probe
from fsdp_conformance.probes.survey import survey
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.trial.settings import Settings


def test_differences_are_listed(monkeypatch, capsys):
    """The real command runs in the slow test; this one only gives it two devices that differ."""
    answers = iter([{"item": "unordered", "a view": "8"}, {"item": "ordered", "a view": "8"}])
    monkeypatch.setattr(probe, "survey", lambda runner, world_size: next(answers))
    assert cli.main(["probe", "--fsdp-device", "sim"]) == 1
    shown = capsys.readouterr().out
    assert "1 of 2 probes differ" in shown and "unordered" in shown and "a view" not in shown


@pytest.mark.slow
def test_the_checker_agrees_with_streams_that_really_wait(capsys):
    assert cli.main(["probe", "--fsdp-device", "sim", "--all"]) == 0
    shown = capsys.readouterr().out
    assert " unordered" in shown and " ordered" in shown and "raises" in shown


def test_sim_answers_as_an_h100_did():
    """h100.json is the output of `probe --all` on an H100, with torch 2.11 and two ranks over NCCL 2.28."""
    recorded = json.loads(Path(__file__).with_name("h100.json").read_text())
    with Runner(Settings(device="sim")) as runner:
        modelled = survey(runner, 2)
    differing = {name for name in recorded if modelled[name] != recorded[name]}
    changed_since = {
        "scaled sum of bfloat16": Change.BFLOAT16_PREMUL_SUM,
        "assigning a number to an element": Change.ASSIGNMENT_DOES_NOT_WAIT,
        "assigning a number at indices": Change.ASSIGNMENT_DOES_NOT_WAIT,
    }
    changed = [words for words, change in changed_since.items() if torch_has(change)]
    assert differing == {name for name in recorded if any(words in name for words in changed)}
