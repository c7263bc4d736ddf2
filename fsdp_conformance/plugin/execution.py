"""The part of the plugin that runs the selected cases on ranks."""

from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import pytest

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.imports.footprint import Footprint
from fsdp_conformance.plugin.collection import CASE, CaseCollection
from fsdp_conformance.plugin.debugging import terminal_of
from fsdp_conformance.plugin.nodes import given_nodes
from fsdp_conformance.plugin.options import Options
from fsdp_conformance.plugin.recording import Recording
from fsdp_conformance.plugin.run_info import (
    describe_clauses,
    describe_extras,
    repeat_command,
    spec_clauses,
)
from fsdp_conformance.plugin.selection import Selection
from fsdp_conformance.plugin.source import source_digest
from fsdp_conformance.plugin.stopping import stopping_on_bad_setup
from fsdp_conformance.plugin.xfail import pass_on_xfail
from fsdp_conformance.ranks.node import NodeLost
from fsdp_conformance.ranks.processes import imports_frozen
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.encoding import to_json
from fsdp_conformance.report.expectations import Expectations, objection
from fsdp_conformance.report.render.terminal import explain, header_lines
from fsdp_conformance.report.results import CaseResult, RunInfo
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.settings import DEFAULT_ADAPTER

#: The cases from this one on that may run side by side.
_STRETCH = pytest.StashKey[tuple[list[Case], int]]()
_RESULT = pytest.StashKey[CaseResult]()


class Execution:
    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        expectations: Expectations | None,
        recording: Recording,
    ) -> None:
        self.config = config
        self.options = options
        self.expectations = expectations
        self.recording = recording
        self.clauses = spec_clauses(options.settings.spec)
        self.run: RunInfo | None = None
        self._unsent_meta: dict[str, Any] | None = None
        self._unsent_code = Footprint()
        self._collecting = ExitStack()
        self._collecting.enter_context(imports_frozen())
        config.add_cleanup(self._collecting.close)
        # What `--collect-only` lists depends on an adapter's claims. The default adapter claims everything.
        is_default = options.settings.adapter == DEFAULT_ADAPTER and not options.only_changed
        has_runner = not (config.getoption("collectonly") and is_default)
        if has_runner:
            # Started now, so that it imports torch while pytest collects.
            self.runner = Runner(options.settings, given_nodes(config), self._say)
            config.add_cleanup(self.runner.close)
            self.runner.terminal = partial(terminal_of, config)
        self.collection = CaseCollection(config, options, self.runner if has_runner else None, recording)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._collecting.close()
        cases = [item.stash[CASE] for item in session.items if CASE in item.stash]
        # pytest calls this hook even when the selection has failed.
        selection = self.collection.selection
        if (
            (cases or self.collection.unchanged)
            and selection is not None
            and not self.config.option.collectonly
        ):
            with stopping_on_bad_setup(self.config, session.items):
                self._begin(cases, selection)
            self._find_stretches(session.items)
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            if terminal and any(case.is_bundled for case in cases):
                terminal.showfspath = False  # The files take turns, which would make a line for each case.

    def _find_stretches(self, items: list[pytest.Item]) -> None:
        if self.options.settings.jobs == 1:
            return
        for may_start_early, group in groupby(items, self._may_start_early):
            members = list(group) if may_start_early else []
            cases = [item.stash[CASE] for item in members]
            for position, item in enumerate(members):
                item.stash[_STRETCH] = cases, position

    def _may_start_early(self, item: pytest.Item) -> bool:
        """Someone's own tests may rest on their order, or on what a fixture does just before them."""
        case = item.stash.get(CASE, None)
        may_be_skipped = any(map(item.get_closest_marker, ("skip", "skipif", "xfail")))
        return case is not None and (case.is_bundled or self.options.jobs_chosen) and not may_be_skipped

    def pytest_report_collectionfinish(self) -> list[str]:
        lines = [] if self.run is None else header_lines(self.run)
        for lack, count in Counter(
            case.lacks for case in self.collection.left_out if case.missing_api
        ).items():
            lines.append(f"left out: {count} cases that need {lack}")
        if self.options.only_changed:
            lines.append(
                f"left out: {len(self.collection.unchanged)} cases that passed with the code as it is now"
            )
        return lines

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if isinstance(item, pytest.Function) and CASE in item.stash:
            item.instance._dispatch = partial(self._dispatch, item)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        report = yield
        if CASE not in item.stash or self.run is None:
            return report
        if _RESULT in item.stash and call.when == "call":
            call.excinfo = None  # or `--pdb` would open here, after it has on the ranks
        if self._unsent_meta is not None:
            report.fsdp_meta, self._unsent_meta = self._unsent_meta, None
        if report.when == "call" or (report.when == "setup" and not report.passed):
            result = item.stash.get(_RESULT, None) or _never_dispatched(item.stash[CASE], report)
            report.fsdp_case = to_json(result)
            report.fsdp_functions = sorted(self.runner.functions.pop(result.id, ()))
            report.fsdp_common = to_json(self._unsent_code | Footprint(files=self.runner.files))
            self._unsent_code, self.runner.files = Footprint(), {}
            report.fsdp_shared_backend = self.runner.devices_shared and self.runner.machine.shared_backend
        return report

    def _begin(self, cases: list[Case], selection: Selection) -> None:
        from fsdp_conformance.authoring.catalog import suite_cases

        is_conformance_run = any(case.clauses for case in (*cases, *self.collection.unchanged))
        if not hasattr(self.config, "workerinput"):
            self.recording.prepare(is_conformance_run)
        self.run, self._unsent_code = self.collection.run, self.runner.machine.footprint
        self.recording.unchanged = len(self.collection.unchanged)
        self.runner.preload(cases)
        self.clauses |= describe_clauses(clause for case in cases for clause in case.clauses)
        installed = suite_cases() if is_conformance_run else ()
        catalog = [case for case in installed if self.collection.is_demanded(case)]
        newer = [case for case in installed if not self.collection.is_demanded(case)]
        absent = {case.id: case for case in catalog}
        for case in cases:
            absent.pop(case.id, None)
        own_cases_narrowed = not is_conformance_run and (
            self.collection.deselected or self.config.option.file_or_dir
        )
        if own_cases_narrowed or any(case.lacks is None for case in absent.values()):
            self.run.selection = selection.describe(self.config)
        self.expectations = self.expectations and self.expectations.for_run(self.run)
        # Only a full run looks for stale expectations, and an entry for one of these is not stale.
        left_out = [] if self.run.selection else [*absent.values(), *newer, *self.collection.deselected]
        of_spec = spec_clauses(selection.spec)
        self._unsent_meta = {
            "run": to_json(self.run),
            "own_clauses": [to_json(info) for name, info in self.clauses.items() if name not in of_spec],
            "catalog": _clause_ids(catalog),
            "newer_cases": _clause_ids(newer),
            "own": [
                case.id
                for case in (*cases, *self.collection.deselected)
                if selection.is_own(case) and self.collection.is_wanted(case)
            ],
            "selected": len(cases),
            "uninstalled": [case.id for case in self.collection.left_out],
            "extras": []
            if selection.suites or selection.profiles
            else describe_extras(self.collection.left_out),
            "left_out": [to_json(self.runner.blank_result(case)) for case in left_out],
        }
        if not hasattr(self.config, "workerinput"):
            self.recording.begin(self._unsent_meta)
        if is_conformance_run and cases:
            self._check_adapter(self._unsent_meta["run"])

    def _check_adapter(self, unsent_run: dict[str, Any]) -> None:
        from fsdp_conformance.plugin.preflight import preflight

        result, fault = preflight(self.runner)
        if fault:
            self.recording.add(result)
            raise SetupError(fault)
        machine = self.runner.machine
        step = Footprint(self.runner.functions.pop(result.id, frozenset()), self.runner.files)
        unsent_run["source"] = source_digest(machine.footprint, step, machine.libraries)
        if self.recording.report is not None:
            self.recording.report.run.source = unsent_run["source"]

    def _dispatch(self, item: pytest.Function) -> None:
        __tracebackhide__ = True
        from fsdp_conformance.ranks.standalone import repeat_output

        case = item.stash[CASE]
        try:
            if _STRETCH in item.stash:
                cases, position = item.stash[_STRETCH]
                self.runner.plan(cases[position:])
            result = self.runner.run(case)
        except NodeLost as lost:
            result = replace(self.runner.blank_result(case), verdict=Verdict.ERROR, message=str(lost))
            item.session.shouldstop = str(lost)
        if result.verdict is not Verdict.PASS:
            result.repeat = repeat_command(self.runner, case.id, installed=bool(case.suite))
        if self.expectations is not None:
            result = self.expectations.applied_to(result)
        item.stash[_RESULT] = result
        repeat_output(self.runner, result)
        pass_on_xfail(item, result, self.runner.raised_types)
        if (complaint := objection(result, self.clauses, self.expectations)) is not None:
            preface = f"{complaint}\n" if self.expectations or not result.verdict.is_failure else ""
            pytest.fail(preface + explain(result, self.clauses), pytrace=False)
        if result.verdict.is_failure:
            pytest.xfail(f"{result.verdict}: {result.expected_reason}")
        if not result.verdict.is_judged:
            pytest.skip(f"{result.verdict}: {result.message}")

    def _say(self, line: str) -> None:
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(line)
            terminal.flush()


def _clause_ids(cases: list[Case]) -> dict[str, list[str]]:
    return {case.id: [clause.id for clause in case.clauses] for case in cases}


def _never_dispatched(case: Case, report: pytest.TestReport) -> CaseResult:
    """For a case that pytest skipped, that failed in a fixture, or that the backstop ended."""
    result = Runner.blank_result(case)
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "skipped"
        return replace(result, verdict=Verdict.NOT_RUN, message=reason)
    text = report.longreprtext
    verdict = Verdict.TIMEOUT if "pytest-timeout" in text else Verdict.ERROR
    return replace(result, verdict=verdict, message=text[-2000:], seconds=report.duration)
