"""The pytest entry point. It imports no torch, and does nothing until an option or a case calls for it.

PYTEST_DONT_REWRITE: `fsdp-conformance run` imports this file before pytest starts, which would warn of that.
"""

import os
import sys
from pathlib import Path
from typing import Any

import pytest

from fsdp_conformance.imports.locations import SUITES
from fsdp_conformance.plugin import options
from fsdp_conformance.plugin.discovery import SuiteModule, add_installed_suites
from fsdp_conformance.plugin.earlier_report import claim_for


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:
        claim_for(early_config, args)


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    # As a package, pytest would import it under the top-level name `suites`, which may be the user's.
    return pytest.Dir.from_parent(parent, path=path) if path == SUITES else None


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Module | None:
    return SuiteModule.from_parent(parent, path=module_path) if module_path.parent == SUITES else None


def pytest_configure(config: pytest.Config) -> None:
    if options.asks_for_suites(config):
        add_installed_suites(config)
    config.pluginmanager.register(_Activator(config), "fsdp-conformance-activator")


class _Activator:
    """Loads the rest of the plugin at the first sign of a case."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._recording: Any = None
        self._bad_setup: pytest.UsageError | None = None

    @pytest.hookimpl(tryfirst=True)  # before pytest-xdist starts its workers
    def pytest_sessionstart(self) -> None:
        if options.promises_cases(self._config):
            self._activate()

    def pytest_collect_file(self, file_path: Path) -> None:
        if file_path.parent == SUITES:
            self._activate_in_collection()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> None:
        bases = sys.modules.get("fsdp_conformance.authoring.testcase")
        if bases is not None and isinstance(obj, type) and issubclass(obj, bases.RankTestCase):
            self._activate_in_collection()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._bad_setup is not None:
            from fsdp_conformance.plugin.stopping import stopping_on_bad_setup

            with stopping_on_bad_setup(self._config, items):
                raise self._bad_setup

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # pytest-xdist's controller collects nothing, so a worker's report is the first sign.
        if hasattr(report, "fsdp_meta") and self._recording is None:
            self._activate().pytest_runtest_logreport(report)

    def _activate_in_collection(self) -> None:
        try:
            self._activate()
        except pytest.UsageError as error:  # raised now, it would be blamed on the file being collected
            self._bad_setup = error

    def _activate(self) -> Any:
        """Returns the plugin that records results."""
        if self._recording is None:
            from fsdp_conformance.plugin.activation import activate

            self._recording = activate(self._config)
        return self._recording
