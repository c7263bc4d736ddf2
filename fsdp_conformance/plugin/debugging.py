"""Lets pytest's tools reach the ranks: its terminal, for a debugger there, and pytest-cov."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from fsdp_conformance.observe.records import CoverageRequest


@contextmanager
def terminal_of(config: pytest.Config) -> Iterator[None]:
    config.hook.pytest_enter_pdb(config=config, pdb=None)  # stops pytest-timeout's clock
    capture = config.pluginmanager.get_plugin("capturemanager")
    if capture is not None:
        capture.suspend(in_=True)
    try:
        yield
    finally:
        if capture is not None:
            capture.resume()


def running_coverage() -> CoverageRequest | None:
    """What coverage.py is measuring in this process, as under `pytest --cov`."""
    running = sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None
    if running is None:
        return None
    options = {
        name: running.get_option(f"run:{name}") for name in ("source", "source_pkgs", "omit", "branch")
    }
    options["include"] = running.get_option("run:include")
    data_file = Path(running.get_option("run:data_file")).absolute()
    return CoverageRequest(str(data_file), options, running.config.config_file)
