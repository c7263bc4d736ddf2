"""The part of the plugin that gathers results into the report, and decides the exit status."""

import time
from pathlib import Path
from typing import Any

import pytest

from fsdp_conformance.imports.footprint import Footprint
from fsdp_conformance.plugin.changes import Record, conditions_of
from fsdp_conformance.plugin.options import Options, given_on_command_line
from fsdp_conformance.plugin.run_info import spec_clauses
from fsdp_conformance.report.encoding import from_json
from fsdp_conformance.report.expectations import Expectations
from fsdp_conformance.report.folder import DEFAULT_FOLDER, prepare_folder
from fsdp_conformance.report.render.terminal import header_lines, summary_lines
from fsdp_conformance.report.results import CaseResult, ClauseInfo, Report, RunInfo
from fsdp_conformance.report.storage import write_reports
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict

#: Verdicts that pytest counts as passed, and how its progress line shows them.
_QUALIFIED_PASSES = {Verdict.REFUSED.value: "r", Verdict.WARN.value: "w"}


class Recording:
    def __init__(self, config: pytest.Config, options: Options, expectations: Expectations | None) -> None:
        self.config, self.options, self.expectations = config, options, expectations
        self.report: Report | None = None
        self.folder: Path | None = None
        self.complaints: list[str] = []
        self._meta: dict[str, Any] = {}
        self._named_folder = options.report or config.invocation_params.dir / DEFAULT_FOLDER
        self._record: Record | None = None
        #: With `--fsdp-changed`: how many cases were left out.
        self.unchanged = 0
        self._started = time.monotonic()
        self._interruption = ""
        if (
            options.report is not None
            and not config.getoption("collectonly")
            and not hasattr(config, "workerinput")
        ):
            self.prepare(is_conformance_run=True)

    def prepare(self, is_conformance_run: bool) -> None:
        """Someone's own `FSDPTest`s leave no report behind unless they ask for one."""
        if self.folder is None and is_conformance_run:
            prepare_folder(self._named_folder)
            self.folder = self._named_folder

    def earlier(self, run: RunInfo) -> Record:
        """What the runs before this one have settled."""
        if self._record is None:
            conditions = conditions_of(run, self.options.settings)
            self._record = Record.still_valid(self._named_folder, conditions)
        return self._record

    def begin(self, meta: dict[str, Any]) -> None:
        own = [from_json(ClauseInfo, clause) for clause in meta["own_clauses"]]
        # A clause about what the installed torch lacks has no case here, and cannot be demanded.
        moot = set().union(*meta["newer_cases"].values()).difference(*meta["catalog"].values())
        clauses = [*(c for c in spec_clauses(self.options.settings.spec).values() if c.id not in moot), *own]
        self._meta = meta
        self.report = Report(
            from_json(RunInfo, meta["run"]),
            [],
            clauses,
            meta["catalog"],
            newer_cases=meta["newer_cases"],
            own=meta["own"],
        )

    def add(self, result: CaseResult) -> None:
        if self.report is not None:
            self.report.cases.append(result)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.report is None and (meta := getattr(report, "fsdp_meta", None)):
            self.begin(meta)
            self.prepare(bool(meta["catalog"]))
        if self.report is not None and (case := getattr(report, "fsdp_case", None)):
            self.add(result := from_json(CaseResult, case))
            self._note_code(self.report.run, result, report)
            if backend := getattr(report, "fsdp_shared_backend", None):
                self.report.run.devices_shared, self.report.run.shared_backend = True, backend

    def _note_code(self, run: RunInfo, result: CaseResult, report: Any) -> None:
        record = self.earlier(run)
        record.common = from_json(Footprint, report.fsdp_common) | record.common
        # What could not run, or pytest skipped, may run the next time.
        is_settled = not report.failed and report.when == "call" and result.verdict is not Verdict.NOT_RUN
        record.add(result.id, report.fsdp_functions, is_as_expected=is_settled)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        case = getattr(report, "fsdp_case", {})
        verdict = case.get("verdict")
        if report.passed and verdict == Verdict.REFUSED and not case["declared"]:
            return "passed", "u", ("UNDECLARED REFUSAL", {"yellow": True})
        if report.passed and verdict in _QUALIFIED_PASSES:
            return "passed", _QUALIFIED_PASSES[verdict], (verdict.upper(), {"yellow": True})
        return None

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interruption = str(excinfo.value) or "interrupted from the keyboard"

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.config.getoption("collectonly") or self.config.getoption("setuponly", False):
            return
        if self.report is not None:
            self._conclude(self.report, session)
        is_idle = session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
        if is_idle and self.unchanged:
            session.exitstatus = pytest.ExitCode.OK
            return
        cases = [] if self.report is None else self.report.cases
        expects_cases = self.report is not None or given_on_command_line(self.config)
        if (
            expects_cases
            and session.exitstatus == pytest.ExitCode.OK
            and not any(c.verdict.is_judged for c in cases)
        ):
            self.complaints.append(
                "No case was judged, so this run proves nothing. `-rs` shows why cases did not run."
            )
        if self.complaints and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.unchanged and self.report is not None and not self.report.cases:
            terminalreporter.write_line("No case has failed or run code that has changed, so none was run.")
        elif self.report is not None and self.folder is not None:
            terminalreporter.section("FSDP conformance")
            header = header_lines(self.report.run) if self.config.getoption("dist", "no") != "no" else []
            summary = [*summary_lines(self.report, self._meta["uninstalled"]), *self._meta["extras"]]
            for line in (*header, *summary, f"reports: {self.folder}"):
                terminalreporter.write_line(line)
        for complaint in self.complaints:
            terminalreporter.write_line(complaint, red=True, bold=True)

    def _conclude(self, report: Report, session: pytest.Session) -> None:
        run = report.run
        run.seconds = round(time.monotonic() - self._started, 2)
        was_stopped = session.exitstatus in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERRUPTED)
        if was_stopped or len(report.cases) < self._meta["selected"]:
            cause = (
                session.shouldstop or session.shouldfail or self._interruption or "some cases did not start"
            )
            run.interrupted = str(cause)
        if self.expectations is not None and not run.selection and not run.interrupted:
            left_out = [from_json(CaseResult, case) for case in self._meta["left_out"]]
            stale = self.expectations.for_run(run).unmatched([*report.cases, *left_out])
            self.complaints += [f"Stale expectation: {entry}" for entry in stale]
        places = {case_id: place for place, case_id in enumerate(report.catalog)}
        report.cases.sort(key=lambda case: places.get(case.id, len(places)))
        if self.folder is not None:
            try:
                write_reports(report, self.folder)
                if self._record is not None and report.cases:
                    self._record.write(self.folder)
            except SetupError as error:
                self.complaints.append(str(error))
