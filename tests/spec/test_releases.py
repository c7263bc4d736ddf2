"""Verdicts follow the installed release of torch, and say when it is one that nobody has described."""

import pytest
from inner_runs import run_pytest

from fsdp_conformance import Change
from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.report.wording import caveats
from fsdp_conformance.spec.releases import NEWEST_TORCH, is_newer_than_described


@pytest.mark.parametrize(
    ("version", "has_it"),
    [("2.9.1", False), ("2.14.1+cpu", False), ("2.15.0a0+git12ab", True), ("2.15.0", True), ("3.0.0", True)],
)
def test_a_change_holds_from_its_release_on(version, has_it):
    assert Change.OWN_REDUCE_DTYPE.is_in(version) == has_it


def test_only_a_later_minor_release_is_undescribed():
    versions = [f"{NEWEST_TORCH}.3+cu130", "", "custom", "9.0.0.dev1"]
    assert list(map(is_newer_than_described, versions)) == [False, False, False, True]


def test_cases_for_another_release_are_not_demanded(tmp_path):
    """Every release has some: the suite `arguments` has one for old releases, and `finalization` for new."""
    run = run_pytest(tmp_path, "--fsdp-installed", "--fsdp-device=cpu", "--fsdp-suite=dtypes")
    assert "that need another release of torch" in run.output
    report = read_report(tmp_path / "reports" / "latest")
    foreign = {case.id for case in suite_cases() if case.missing_api}
    assert set() < foreign <= set(report.newer_cases)
    assert foreign.isdisjoint(report.catalog)
    assert {clause.id for clause in report.clauses} == set().union(*report.catalog.values())

    report.run.selection = []
    report.run.versions["torch"], report.run.undescribed_api = "9.0.0", ["FSDPModule.compress"]
    newer, api = caveats(report.run)
    assert f"torch 9.0.0 is newer than {NEWEST_TORCH}" in newer
    assert api.endswith("FSDPModule.compress")
