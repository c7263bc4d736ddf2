"""Which cases the default run and `-m smoke` have, their order, and the parts of a split run."""

from collections import defaultdict
from pathlib import Path
from runpy import run_path

import pytest
from inner_runs import run_pytest

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.authoring.description import written_name
from fsdp_conformance.authoring.ranking import (
    TABLE,
    lowest_strength,
    parts_of_equal_time,
    ranked,
    seconds,
    smoke,
)
from fsdp_conformance.programs.covering import APIS
from fsdp_conformance.programs.program import Program
from fsdp_conformance.programs.rows import Offer, Rows
from fsdp_conformance.spec.features import CORE

SHARDS_NOTHING = """
import torch.distributed as dist
from fsdp_conformance import Adapter, Sharded

class Replicated(Sharded):
    def step(self):
        for parameter in self.module.parameters():
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
        return super().step()

    def full_state(self):
        return self.module.state_dict()

class DataParallel(Adapter):
    features = frozenset()

    def shard(self, model, plan, make_optimizer):
        return Replicated(model, make_optimizer(model), plan)
"""


def listed(folder, *arguments):
    output = run_pytest(folder, "--fsdp-installed", "--collect-only", "-q", *arguments).output
    return [line for line in output.splitlines() if line.startswith("suites/")]


def test_the_table_names_cases_that_exist():
    names = {"suites/test_" + line.partition("\t")[0] for line in TABLE.read_text().splitlines()}
    assert names <= {case.id for case in suite_cases()}


def test_the_default_run_has_every_written_method():
    def methods(cases):
        return {(case.suite, case.address.class_name, written_name(case)) for case in cases}

    assert methods(case for case in suite_cases() if ranked(case).strength == 1) == methods(suite_cases())


def test_beside_a_known_failure_the_default_run_has_a_case_of_its_method_that_can_catch():
    cases, offers = [case for case in suite_cases() if case.program is None], defaultdict(set)
    run_path(str(Path(__file__).parents[2] / "benchmarks" / "ranking.py"))["add_passing_neighbours"](
        offers, cases
    )
    kept = set().union(*(offers[case.id] for case in cases if ranked(case).strength == 1))
    assert kept
    assert kept == set().union(*offers.values())


@pytest.mark.parametrize("features", [Offer().features, Offer().features - APIS, frozenset()], ids=len)
def test_smoke_has_every_claimed_profile_and_every_clause_of_core_and_nothing_unclaimed(features):
    chosen = smoke(suite_cases(), Rows(Offer(features), Program(), for_own_model=False))
    cases = [case for case in suite_cases() if case.id in chosen]
    assert all(set(map(str, case.features)) | ranked(case).features <= features for case in cases)

    def subjects(cases):
        return {c.id if c.profile == CORE else c.profile for case in cases for c in case.clauses}

    possible = [c for c in suite_cases() if seconds(c, Offer(features)) and not (c.extra_module or c.lacks)]
    assert subjects(cases) == subjects(possible)


def test_smoke_fails_an_engine_that_shards_nothing(tmp_path):
    (tmp_path / "adapter.py").write_text(SHARDS_NOTHING)
    outcome = run_pytest(tmp_path, "--fsdp-impl=adapter.py", "--fsdp-report=out", "-m", "smoke", "-x")
    (failed,) = [case for case in outcome.cases.values() if case["verdict"] == "fail"]
    assert outcome.status == 1 and failed["suite"] == "sharding"


def test_a_case_of_strength_three_runs_when_it_is_named(tmp_path):
    spare = next(case for case in suite_cases() if ranked(case).strength == 3 and not case.lacks)
    usual = listed(tmp_path)
    assert spare.id not in usual
    places = {case.id: ranked(case).place for case in suite_cases()}
    assert usual == sorted(usual, key=places.__getitem__)
    assert spare.id in listed(tmp_path, "-k", spare.address.method)


def test_parts_are_of_about_equal_time():
    costs = [seconds(case, Offer()) for case in suite_cases()]
    parts = parts_of_equal_time(costs, 7)
    totals = [sum(cost for cost, own in zip(costs, parts, strict=True) if own == part) for part in range(7)]
    assert max(totals) < 1.05 * min(totals)


@pytest.mark.parametrize(("owns_tools", "strength"), [(True, 1), (False, None)])
def test_only_pytorchs_engines_answer_for_its_tools(owns_tools, strength):
    case = next(case for case in suite_cases() if case.id.endswith("test_large_norm_of_dtensors"))
    assert lowest_strength(case, Rows(Offer(owns_tools=owns_tools), Program(), False)) == strength
