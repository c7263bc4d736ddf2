"""Sees the script's learning-rate schedulers, and for how many of their steps they were planned."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from fsdp_conformance.check.journal import Schedule
from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.rank.loop import Loop
from fsdp_conformance.check.records import Evidence
from fsdp_conformance.imports.patching import intercept

#: A scheduler keeps its optimizer alive, and some scripts make new ones all the time.
_MOST_KEPT = 8
#: A function is followed to this many times the steps that were made.
_LOOK_AHEAD, _FURTHEST = 64, 200_000
_SHORTEST_DECAY = 3


class Schedules:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._made: deque[tuple[Any, str]] = deque(maxlen=_MOST_KEPT)
        self._is_hurried = False

    def install(self) -> None:
        for kind in (LRScheduler, lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler):
            intercept(kind, "__init__", self._make)
        intercept(LRScheduler, "step", self._step)

    def report(self) -> None:
        """At the script's end, when calling its functions can no longer disturb it."""
        parts = [part for each, _ in self._made for part in getattr(each, "_schedulers", ())]
        for scheduler, line in self._made:
            if scheduler not in parts:
                with suppress(Exception):  # the script's own function may refuse steps beyond its last
                    planned = _decay_end(scheduler, max(self._loop.step, scheduler.last_epoch))
                    drives = self._loop.has_stepped(scheduler.optimizer)
                    self._loop.send(Schedule(line, planned, scheduler.last_epoch, drives))

    def _make(self, make: Callable[[], None], scheduler: Any, *_: Any) -> None:
        make()
        self._made.append((scheduler, lines.current_line()))

    def _step(self, step: Callable[[], None], scheduler: LRScheduler, *_: Any) -> None:
        step()
        if not self._is_hurried and 0 < 2 * (self._loop.step - 1) <= scheduler.last_epoch:
            self._is_hurried = True
            self._loop.send(Evidence.HURRIED_SCHEDULE)


def _decay_end(scheduler: Any, steps: int) -> int:
    """The scheduler's step at which its decay ends, or 0 if it has no such step."""
    match scheduler:
        case lr_scheduler.SequentialLR():
            end = _decay_end(scheduler._schedulers[-1], steps)
            return end and scheduler._milestones[-1] + end
        case lr_scheduler.CosineAnnealingLR():
            return int(scheduler.T_max)
        case lr_scheduler.OneCycleLR():
            return int(scheduler.total_steps)
        case lr_scheduler.PolynomialLR():
            return int(scheduler.total_iters)
        case lr_scheduler.LinearLR() if scheduler.end_factor < scheduler.start_factor:
            return int(scheduler.total_iters)
        case lr_scheduler.LambdaLR():
            factors = map(scheduler.lr_lambdas[0], range(min(_LOOK_AHEAD * steps, _FURTHEST)))
            falling = 0
            for step, (now, then) in enumerate(pairwise(factors)):
                if falling >= _SHORTEST_DECAY and (then >= now or now <= 0):
                    return step
                falling = falling + 1 if then < now else 0
    return 0
