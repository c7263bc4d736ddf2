"""Runs one test method on one rank, with unittest's own rules for set-up, subtests and clean-up."""

import inspect
import unittest
from bdb import BdbQuit
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, update_wrapper
from typing import Any

from fsdp_conformance.judging.blame import blame, setup_failure
from fsdp_conformance.observe.trail import leaving_a_trail
from fsdp_conformance.observe.writers import tracking_writers
from fsdp_conformance.ranks.worker.case_import import import_case_class
from fsdp_conformance.ranks.worker.debugger import Debugger
from fsdp_conformance.ranks.worker.reporter import Reporter
from fsdp_conformance.spec.errors import HarnessError, NotRun
from fsdp_conformance.trial.global_state import GlobalState
from fsdp_conformance.trial.job import CaseJob, Mode, Tracing
from fsdp_conformance.trial.rank import Rank

_TRACERS = {Tracing.WRITERS: tracking_writers, Tracing.TRAIL: leaving_a_trail}
_NEVER_RUNS = "{} is an `async def` or a generator, so its body would never run. Make it a plain method."


def run_case(rank: Rank, job: CaseJob, reporter: Reporter, debugger: Debugger) -> None:
    rank.begin(job)
    reporter.begin(rank)
    try:
        case_class = import_case_class(job.address, job.import_path)
    except BaseException as error:
        reporter.send(setup_failure(rank.index, error))
        reporter.finish(rank, spent=True)
        return
    # After the import, whose settings are for all of the file's cases.
    rank.global_state = GlobalState(rank.device)
    _run_method(case_class, rank, _StreamingResult(rank, reporter, debugger))
    reporter.finish(rank, spent=not rank.global_state.restore() or rank.spent)


def _run_method(case_class: Any, rank: Rank, result: "_StreamingResult") -> None:
    job = rank.job
    if rank.config.mode is not Mode.THREAD or rank.index == 0:
        rank.seed_generators()
    if rank.config.mode is Mode.THREAD:
        rank.exchange(None)  # threads share the generators: nobody draws before they are seeded
    try:
        case = case_class(job.address.method)
        case._rank = rank
        for name in ("setUp", "tearDown", "setUpClass", "tearDownClass"):
            if inspect.iscoroutinefunction(getattr(case, name)) or inspect.isgeneratorfunction(
                getattr(case, name)
            ):
                raise HarnessError(_NEVER_RUNS.format(name))
        method = getattr(case, job.address.method)
        setattr(case, job.address.method, update_wrapper(partial(_call_method, method, rank, result), method))
        case_class.setUpClass()
        case.run(result)
        case_class.tearDownClass()
        case_class.doClassCleanups()
        for _, error, _ in case_class.tearDown_exceptions:  # unittest only collects them
            result.report(error)
        if rank.device.type != "cpu":
            rank.hooks.synchronize()  # a kernel's error or a stuck collective belongs to this case
    except BaseException as error:
        result.report(error)


def _call_method(method: Callable[..., object], rank: Rank, result: "_StreamingResult") -> None:
    trigger = rank.job.trigger
    try:
        with _TRACERS[rank.job.tracing](rank.job.address.file) if rank.job.tracing else nullcontext():
            returned = (
                method() if trigger is None or rank.job.program is not None else method(trigger=trigger)
            )
    except BaseException as error:  # a distributed checkpoint's errors are no `Exception`s
        if not (trigger and blame(rank, error).by_implementation):
            raise
        result.report(error)
        rank.await_all_refusals()  # reading needs every rank
        for check in rank.refusal_checks:
            try:
                check()
            except Exception as harm:
                raise harm from None
        return
    finally:
        rank.refusal_checks.clear()
    if inspect.isawaitable(returned) or inspect.isgenerator(returned) or inspect.isasyncgen(returned):
        getattr(returned, "close", list)()
        raise HarnessError(_NEVER_RUNS.format(rank.job.address.method))


class _StreamingResult(unittest.TestResult):
    """Sends each exception at once: the rank may hang or die before the test method ends."""

    def __init__(self, rank: Rank, reporter: Reporter, debugger: Debugger) -> None:
        super().__init__()
        self._rank = rank
        self._reporter = reporter
        self._debugger = debugger

    def report(self, error: BaseException, subtest: str = "") -> None:
        raised = blame(self._rank, error, subtest)
        is_beside_the_point = raised.by_transport or isinstance(error, BdbQuit)
        if self._rank.config.settings.post_mortem and raised.verdict.is_failure and not is_beside_the_point:
            self._debugger.post_mortem(error)
        self._reporter.send(raised)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.report(err[1])

    addFailure = addExpectedFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: Any, err: Any) -> None:
        if err is not None:
            self.report(err[1], subtest._subDescription())

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self.report(NotRun(reason))
