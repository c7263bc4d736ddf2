import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.cli import main
from fsdp_conformance.mutants.bugs import bugs, changed_files
from fsdp_conformance.programs.program import Program
from fsdp_conformance.spec.errors import SetupError

for_its_torch = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="the patches fit torch 2.13"
)


@for_its_torch
def test_each_report_can_be_brought_about():
    ids = [case.id for case in suite_cases()]
    for bug in bugs().values():
        assert sum(map(bool, (bug.patch, bug.release, bug.left_out))) == 1, bug.name
        assert all(any(part in name for name in ids) for part in bug.cases), bug.name
        Program.parse(bug.program)
        for path, text in changed_files(bug.patch or bug.fix):
            assert text != Path(path).read_text(), bug.name
            compile(text, path, "exec")


@for_its_torch
def test_the_command_tells_caught_from_missed(capsys, monkeypatch):
    assert main(["bugs", "163130", "pytorch/pytorch#186998"]) == 0
    assert len(re.findall(r"^caught .*suites/test_", capsys.readouterr().out, re.MULTILINE)) == 2
    name = "pytorch/pytorch#170648"
    monkeypatch.setitem(
        bugs(), name, replace(bugs()[name], cases=["test_pinning_pin"])
    )  # which cannot see it
    assert main(["bugs", "170648", "147810"]) == 1
    assert "1 left-out, 1 missed" in capsys.readouterr().out


def test_an_unknown_report_is_refused(capsys):
    assert main(["bugs", "163131"]) == 2
    assert "163130" in capsys.readouterr().err


def test_the_page_gives_the_blind_scores():
    page = (Path(__file__).parents[2] / "docs" / "proof.md").read_text()
    for batch in {bug.batch for bug in bugs().values()} - {0}:
        tried = [bug.caught_blind for bug in bugs().values() if bug.batch == batch]
        assert re.search(rf"^\| {batch}, .*\| {sum(tried)} of {len(tried)} \|", page, re.MULTILINE)


@for_its_torch
def test_a_patch_outside_functions_is_refused_since_it_would_change_nothing():
    patch = "@ checkpoint/state_dict.py\n- def _get_fqns(\n+ @functools.cache\n+ def _get_fqns("
    with pytest.raises(SetupError, match="no effect outside functions"):
        changed_files(patch)
