import pytest

from fsdp_conformance import cli
from fsdp_conformance.cli import probe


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
