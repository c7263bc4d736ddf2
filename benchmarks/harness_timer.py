"""A pytest plugin for harness.py: writes each test's wall and CPU seconds, with all of pytest's hooks."""

import json
import os
import time
from collections.abc import Generator
from pathlib import Path

import pytest

_seconds: list[tuple[float, float]] = []
_outcomes: list[str] = []


def cpu_seconds() -> float:
    """Of this process, and of the descendants that have ended."""
    return sum(os.times()[:4])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol() -> Generator[None, object, object]:
    wall, cpu = time.perf_counter(), cpu_seconds()
    result = yield
    _seconds.append((time.perf_counter() - wall, cpu_seconds() - cpu))
    return result


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call":
        _outcomes.append(report.outcome)


def pytest_sessionfinish() -> None:
    Path("timings.json").write_text(json.dumps({"seconds": _seconds, "outcomes": _outcomes}))
