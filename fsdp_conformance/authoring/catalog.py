"""Every case of the installed suites, found without pytest."""

import sys
import unittest
from functools import cache
from pathlib import Path
from types import ModuleType

from fsdp_conformance.authoring.description import Case, describe
from fsdp_conformance.authoring.testcase import RankTestCase
from fsdp_conformance.importing import import_source
from fsdp_conformance.locations import SUITES


def suite_names() -> list[str]:
    return [file.stem.removeprefix("test_") for file in sorted(SUITES.glob("test_*.py"))]


@cache
def suite_cases() -> tuple[Case, ...]:
    cases = []
    for name in suite_names():
        module = _module(SUITES / f"test_{name}.py")
        for value in vars(module).values():
            if (
                isinstance(value, type)
                and issubclass(value, RankTestCase)
                and value.__module__ == module.__name__
            ):
                cases += [describe(value, method) for method in unittest.TestLoader().getTestCaseNames(value)]
    return tuple(cases)


def _module(file: Path) -> ModuleType:
    for package in ("suites", "fsdp_conformance.suites"):
        collected = sys.modules.get(f"{package}.{file.stem}")
        if collected is not None and collected.__file__ == str(file):
            return collected
    return import_source(str(file))
