"""A failing hand-written case is run without each of its settings before its clause is blamed."""

from dataclasses import replace
from unittest import mock

import pytest

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.authoring.scenarios import only_trains
from fsdp_conformance.mutants.catalog import entries
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.trial.job import CaseJob
from fsdp_conformance.trial.settings import Settings
from fsdp_conformance.trial.setup import OPTIONAL_FIELDS


@pytest.fixture(scope="module")
def runner():
    with Runner(Settings(device="sim")) as runner:
        yield runner


def test_stale_low_precision_weights_need_no_freezing(runner):
    runner.use_adapter(entries()["compute_copy_is_never_refreshed"].adapter)
    result = runner.run(next(case for case in suite_cases() if case.id.endswith("one_unit_mostly_frozen")))
    assert (result.verdict, result.needless) == ("fail", ["frozen"])
    assert "mixed-precision" in result.features


def test_a_cases_own_assertion_needs_its_setting(runner):
    runner.use_adapter(entries()["inner_units_are_not_offloaded"].adapter)
    own = [case for case in suite_cases() if "cpu_offload.placement" in (c.id for c in case.clauses)]
    result = next(result for result in map(runner.run, own) if result.verdict == "fail")
    assert result.needless == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_correct_engine_gives_no_wrong_number_without_a_setting(runner):
    """Or a setting would seem needless, only because the case makes no sense without it."""
    runner.use_adapter("reference")
    wrong, passed_without = [], set()
    for case in suite_cases():
        if case.program is None and not case.extra_module and not case.lacks and only_trains(case):
            for feature in OPTIONAL_FIELDS.keys() & set(runner.run(case).features):

                def job(*arguments, feature=feature, **keywords):
                    return replace(CaseJob(*arguments, **keywords), without=(feature,))

                with mock.patch("fsdp_conformance.ranks.runner.CaseJob", job):
                    if (result := runner.run(case)).difference is not None:
                        wrong.append((case.id, feature, result.message))
                if result.verdict == "pass":
                    passed_without.add(feature)
    assert (wrong, passed_without) == ([], set(OPTIONAL_FIELDS))
