"""Every case of the installed suites, found without pytest."""

import importlib
import unittest
from functools import cache

from fsdp_conformance.authoring.description import Case, describe
from fsdp_conformance.authoring.testcase import RankTestCase
from fsdp_conformance.imports.locations import SUITES


def suite_names() -> list[str]:
    return [file.stem.removeprefix("test_") for file in sorted(SUITES.glob("test_*.py"))]


@cache
def suite_cases() -> tuple[Case, ...]:
    cases = []
    for name in suite_names():
        module = importlib.import_module(f"fsdp_conformance.suites.test_{name}")
        for value in vars(module).values():
            if (
                isinstance(value, type)
                and issubclass(value, RankTestCase)
                and value.__module__ == module.__name__
            ):
                cases += [describe(value, method) for method in unittest.TestLoader().getTestCaseNames(value)]
    return tuple(cases)
