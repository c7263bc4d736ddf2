"""Runs the cases that come next beside the one that is waited for, so that results keep their order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.ranks.inbox import Inbox

T = TypeVar("T")
_POLL_SECONDS = 0.1
_LOOK_AHEAD = 200


@dataclass
class _Running(Generic[T]):
    steps: Generator[bool | None, None, T]
    #: It has no ranks yet. No later case starts before it, or a large world would wait for ever.
    queued: bool = False


class Schedule(Generic[T]):
    """`evaluate` yields `True` while its case waits for ranks, and `None` while it waits for messages."""

    def __init__(
        self, evaluate: Callable[[Case], Generator[bool | None, None, T]], inbox: Inbox, jobs: int
    ) -> None:
        self._evaluate, self._inbox, self._jobs = evaluate, inbox, jobs
        self._planned: deque[Case] = deque()
        self._running: dict[Case, _Running[T]] = {}
        self._finished: dict[Case, T] = {}

    def knows(self, case: Case) -> bool:
        return case in self._finished or case in self._running or case in self._planned

    def plan(self, cases: Iterable[Case]) -> None:
        """From now on, these may start before they are asked for. What was planned before is dropped."""
        for running in self._running.values():
            running.steps.close()
        self._planned, self._running, self._finished = deque(cases), {}, {}

    def result(self, case: Case) -> T:
        if not self.knows(case):
            self.plan([case])
        try:
            self._advance(0)
            while case not in self._finished:
                self._advance(_POLL_SECONDS)
        except BaseException:
            self.plan([])
            raise
        return self._finished.pop(case)

    def _advance(self, timeout: float) -> None:
        self._inbox.deliver(timeout)
        for case in list(self._running):
            self._step(case)
        while self._planned and len(self._running) < self._jobs:
            if any(running.queued for running in self._running.values()):
                break
            case = self._next_case()
            self._planned.remove(case)
            self._running[case] = _Running(self._evaluate(case))
            self._step(case)

    def _next_case(self) -> Case:
        """The first whose world is idle: a second team for one world would have to warm its own caches."""
        busy = {(case.mode, case.world_size) for case in self._running}
        ahead = islice(self._planned, _LOOK_AHEAD)
        return next((case for case in ahead if (case.mode, case.world_size) not in busy), self._planned[0])

    def _step(self, case: Case) -> None:
        running = self._running[case]
        try:
            running.queued = bool(next(running.steps))
        except StopIteration as end:
            self._finished[case] = end.value
            del self._running[case]
