"""Runs one test method on one rank, with unittest's own rules for set-up, subtests and clean-up."""

import os
import random
import unittest
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist

from fsdp_conformance.errors import NotRun
from fsdp_conformance.ranks.blame import blame, setup_failure
from fsdp_conformance.ranks.case_import import import_case_class
from fsdp_conformance.ranks.context import Rank
from fsdp_conformance.ranks.messages import Job, Mode
from fsdp_conformance.ranks.reporter import Reporter


def run_case(rank: Rank, job: Job, reporter: Reporter) -> None:
    rank.begin(job)
    reporter.begin(rank)
    modes, folder, environment = _global_modes(rank), os.getcwd(), dict(os.environ)
    try:
        case_class = import_case_class(job)
    except BaseException as error:
        reporter.send(setup_failure(rank.index, error))
    else:
        _run_method(case_class, rank, _StreamingResult(rank, reporter))
    os.chdir(folder)
    if os.environ != environment:
        for name in os.environ.keys() - environment.keys():
            os.environ.pop(name, None)
        os.environ.update(environment)
    reporter.finish(rank, spent=_global_modes(rank) != modes)


def _run_method(case_class: Any, rank: Rank, result: "_StreamingResult") -> None:
    job = rank.job
    if rank.seat.mode is not Mode.THREAD or rank.index == 0:
        random.seed(job.seed)
        torch.manual_seed(job.seed)
    if rank.seat.mode is Mode.THREAD:
        rank.exchange(None)  # threads share the generators: nobody draws before they are seeded
    try:
        case = case_class(job.address.method)
        case._rank = rank
        if job.trigger is not None:
            method = getattr(case, job.address.method)
            setattr(case, job.address.method, update_wrapper(partial(method, trigger=job.trigger), method))
        case_class.setUpClass()
        case.run(result)
        case_class.tearDownClass()
        case_class.doClassCleanups()
    except BaseException as error:
        result.report(error)


def _global_modes(rank: Rank) -> tuple[object, ...]:
    """What a case could change that would affect the next one."""
    on_device = rank.device.type != "cpu"
    return (
        id(dist.group.WORLD),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_num_threads(),
        on_device and torch.is_autocast_enabled(rank.device.type),
        on_device and torch.get_device_module(rank.device).current_stream().stream_id,
        on_device and torch.get_device_module(rank.device).current_device(),
    )


class _StreamingResult(unittest.TestResult):
    """Sends each exception at once: the rank may hang or die before the test method ends."""

    def __init__(self, rank: Rank, reporter: Reporter) -> None:
        super().__init__()
        self._rank = rank
        self._reporter = reporter

    def report(self, error: BaseException, subtest: str = "") -> None:
        self._reporter.send(blame(self._rank.index, error, self._rank.adapter, subtest))

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.report(err[1])

    addFailure = addExpectedFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: Any, err: Any) -> None:
        if err is not None:
            self.report(err[1], subtest._subDescription())

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self.report(NotRun(reason))
