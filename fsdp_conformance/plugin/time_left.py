"""A line now and then that says how long a run will still take."""

import pytest

from fsdp_conformance.report.pace import Pace


class TimeLeft:
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        self._pace, self._done = Pace(len(session.items), "cases"), 0

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self) -> None:
        self._done += 1
        if self._terminal and (line := self._pace.line_if_due(self._done)):
            self._terminal.write_line(line)
