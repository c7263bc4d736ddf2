"""Runs a test method on ranks for a caller that has no runner of its own, such as plain unittest."""

import atexit
import builtins
import os
import sys
import unittest
import warnings
from functools import cache

from fsdp_conformance.authoring.description import describe
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.render.terminal import explain
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.trial.settings import Settings


def run_on_ranks(test: unittest.TestCase) -> None:
    runner = _default_runner()
    result = runner.run(describe(type(test), test._testMethodName))
    repeat_output(runner, result)
    if result.verdict.is_failure:
        test.fail(explain(result, {}))
    if not result.verdict.is_judged:
        test.skipTest(f"{result.verdict}: {result.message}")


def repeat_output(runner: Runner, result: CaseResult) -> None:
    """Print and warn in this process what the ranks printed and warned."""
    for report in sorted(result.ranks, key=lambda report: report.rank):
        sys.stdout.writelines(f"[rank {report.rank}] {line}\n" for line in report.output.splitlines())
    for warning in runner.warnings:
        category = getattr(builtins, warning.category, None)
        message = warning.message if category else f"{warning.category}: {warning.message}"
        warnings.warn_explicit(message, category or UserWarning, warning.filename, warning.lineno)


@cache
def _default_runner() -> Runner:
    runner = Runner(Settings(isolate=bool(os.getenv("EXPECTTEST_ACCEPT"))))
    atexit.register(runner.close)
    return runner
