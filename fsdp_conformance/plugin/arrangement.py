"""Splits the selected tests for `--fsdp-shard`, and puts the likeliest failures first."""

from collections.abc import Collection, Mapping

import pytest

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.authoring.ranking import parts_of_equal_time, ranked, seconds
from fsdp_conformance.programs.rows import Offer

#: `None` stands for a test that is no case.
Tests = Mapping[pytest.Item, Case | None]


def in_shard(tests: Tests, shard: tuple[int, int], offer: Offer) -> set[pytest.Item]:
    """By id, so that the parts do not depend on the order in which each runner collects."""
    items = sorted(tests, key=lambda item: item.nodeid)
    costs = [0.0 if (case := tests[item]) is None else seconds(case, offer) for item in items]
    parts = parts_of_equal_time(costs, shard[1])
    return {item for item, part in zip(items, parts, strict=True) if part == shard[0] - 1}


def in_order(tests: Tests, failed_before: Collection[str]) -> list[pytest.Item]:
    """Only the installed cases change places. Someone's own tests may rest on their order."""
    installed = {item: case for item, case in tests.items() if case is not None and case.is_bundled}

    def promise(item: pytest.Item) -> tuple[bool, int]:
        return installed[item].id not in failed_before, ranked(installed[item]).place

    queue = iter(sorted(installed, key=promise))
    return [next(queue) if item in installed else item for item in tests]
