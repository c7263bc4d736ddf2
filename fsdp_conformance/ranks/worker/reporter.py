"""A worker's voice: sends its ranks' results, and their whereabouts while a case takes long."""

import os
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from copy import copy
from multiprocessing.connection import Connection
from traceback import FrameSummary
from typing import Any

import torch
import torch.distributed as dist

from fsdp_conformance.imports.footprint import take_footprint
from fsdp_conformance.imports.locations import PACKAGE
from fsdp_conformance.judging.attempt import NewGroup, Raised, RankStatus
from fsdp_conformance.judging.blame import engine_line, from_case_on
from fsdp_conformance.observe.records import Notes, RankWarning
from fsdp_conformance.observe.statements import StatementRecorder
from fsdp_conformance.ranks.worker.simulated_groups import is_in_threaded_collective
from fsdp_conformance.ranks.worker.stacks import sample_stacks
from fsdp_conformance.trial.job import Mode
from fsdp_conformance.trial.rank import Rank

_HEARTBEAT_SECONDS = 0.3
_RECENT_COLLECTIVES = 12
_COMMUNICATION = (os.path.dirname(dist.__file__), str(PACKAGE / "sim"))
_MAKES_GROUPS = "_new_process_group_helper"
_MOST_WARNINGS = 50
_LONGEST_WARNING = 2000


class Reporter:
    def __init__(self, connection: Connection, statements: StatementRecorder) -> None:
        self._connection = connection
        # Also orders a rank's last heartbeat before its result.
        self._lock = threading.RLock()
        #: Thread id -> the rank that it runs, and since when.
        self._running: dict[int, tuple[Rank, float]] = {}
        #: Thread id -> its processor time at the last heartbeat.
        self._processor_times: dict[int, int] = {}
        self._statements = statements
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def send(self, message: object) -> None:
        if isinstance(message, Raised | RankStatus):
            self._statements.save()
        with self._lock:
            self._connection.send(message)

    def begin(self, rank: Rank) -> None:
        self._statements.begin(rank.job.case_id)
        if self._statements.is_on:
            # coverage.py cannot follow the thread in which autograd would run a device's backward.
            torch.autograd.set_multithreading_enabled(False)
        warnings.showwarning = self._note_warning
        warnings.simplefilter("default", append=True)  # also forgets what earlier cases have shown
        with self._lock:
            self._running[threading.get_ident()] = (rank, time.monotonic())

    def finish(self, rank: Rank, *, spent: bool) -> None:
        with suppress(Exception):  # the case may have closed or replaced them
            sys.stdout.flush()
            sys.stderr.flush()
        with self._lock:
            del self._running[threading.get_ident()]
            self.send(_status(rank, finished=True, spent=spent, footprint=take_footprint()))

    def give_up(self, failure: Raised) -> None:
        self.send(failure)
        self.send(RankStatus(failure.rank, True, {}, (), Notes(), spent=True))

    def current_rank(self) -> int:
        entry = self._current()
        return 0 if entry is None else entry[0].index

    def _current(self) -> tuple[Rank, float] | None:
        """An autograd thread acts on behalf of the process's only rank."""
        running = dict(self._running)
        return running.get(threading.get_ident()) or next(iter(running.values()), None)

    def _note_warning(
        self, message: Any, category: type, filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        entry = self._current()
        if entry is not None and len(entry[0].notes.warnings) < _MOST_WARNINGS:
            text = str(message)[:_LONGEST_WARNING]
            entry[0].notes.warnings.append(RankWarning(category.__name__, text, filename, lineno))

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._lock:
                for thread, (rank, since) in self._running.items():
                    if time.monotonic() - since > _HEARTBEAT_SECONDS:
                        self.send(self._whereabouts(rank, thread))

    def _whereabouts(self, rank: Rank, thread: int) -> RankStatus:
        stacks = sample_stacks()
        own = stacks.pop(thread, [])
        stack, where = _format_stack(own), engine_line(from_case_on(own))
        is_asleep = bool(own) and self._has_slept(thread)
        blocked_in = _untraced_wait(own) if is_asleep else ""
        is_joining = is_asleep and any(frame.name == _MAKES_GROUPS for frame in own)
        joining = _group_in_the_making(thread) if is_joining else None
        is_waiting = _awaits_communication(own)
        if rank.config.mode is not Mode.THREAD:
            # On an accelerator, backward hooks run in a thread of the autograd engine.
            for other in sorted(stacks.keys() - {threading.get_ident()}):
                stack += f"In another thread:\n{_format_stack(stacks[other])}" if stacks[other] else ""
                is_waiting |= _awaits_communication(stacks[other])
                where = where or engine_line([*from_case_on(own)[:1], *stacks[other]])
        return _status(
            rank,
            finished=False,
            stack=stack,
            where=where,
            blocked_in=blocked_in,
            joining=joining,
            is_waiting=is_waiting,
        )

    def _has_slept(self, thread: int) -> bool:
        """Tells one long wait from a loop of short ones, which looks the same at every heartbeat."""
        if not hasattr(time, "pthread_getcpuclockid"):
            return False
        before = self._processor_times.get(thread)
        self._processor_times[thread] = time.clock_gettime_ns(time.pthread_getcpuclockid(thread))
        return self._processor_times[thread] == before


def _untraced_wait(stack: list[FrameSummary]) -> str:
    if is_in_threaded_collective(stack):
        return "collective"
    in_c10d = stack[-1].filename == dist.distributed_c10d.__file__
    return stack[-1].name if in_c10d and stack[-1].name in ("send", "recv") else ""


def _group_in_the_making(thread: int) -> NewGroup | None:
    """Only for a thread that sleeps in there, since this holds its frames and with them their tensors."""
    for frame, _ in traceback.walk_stack(sys._current_frames()[thread]):
        if frame.f_code.co_name == _MAKES_GROUPS:
            return NewGroup(frame.f_locals["group_name"], tuple(frame.f_locals["global_ranks_in_group"]))
    return None


def _awaits_communication(stack: list[FrameSummary]) -> bool:
    """A wait in C++ has no frame of its own, so this goes by the line that made the call."""
    callers = [frame for frame in stack if frame.filename != torch._ops.__file__]
    if not callers or callers[-1].filename == threading.__file__:
        return False
    line = callers[-1].line or ""
    return callers[-1].filename.startswith(_COMMUNICATION) or "wait(" in line or "synchronize(" in line


def _format_stack(stack: list[FrameSummary]) -> str:
    return "".join(traceback.format_list(from_case_on(stack)))


def _status(rank: Rank, *, finished: bool, **details: Any) -> RankStatus:
    notes = copy(rank.notes)
    notes.features = set(notes.features)  # the rank goes on changing its own while this is pickled
    recent = tuple(rank.trace.collectives[-_RECENT_COLLECTIVES:])
    return RankStatus(rank.index, finished, dict(rank.trace.counts), recent, notes, **details)
