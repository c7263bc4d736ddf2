"""A worker's voice: sends its ranks' results, and their whereabouts while a case takes long."""

import sys
import threading
import time
import traceback
import warnings
from copy import copy
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from fsdp_conformance.ranks.blame import from_case_on
from fsdp_conformance.ranks.context import Rank
from fsdp_conformance.ranks.messages import Mode, Notes, Raised, RankWarning, Status
from fsdp_conformance.ranks.simulated_groups import is_in_threaded_collective

_HEARTBEAT_SECONDS = 0.3
_RECENT_COLLECTIVES = 12
_MOST_WARNINGS = 50


class Reporter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # Also orders a rank's last heartbeat before its result.
        self._lock = threading.RLock()
        #: Thread id -> the rank that it runs, and since when.
        self._running: dict[int, tuple[Rank, float]] = {}
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def send(self, message: object) -> None:
        with self._lock:
            self._connection.send(message)

    def begin(self, rank: Rank) -> None:
        warnings.showwarning = self._note_warning
        warnings.simplefilter("default", append=True)  # also forgets what earlier cases have shown
        with self._lock:
            self._running[threading.get_ident()] = (rank, time.monotonic())

    def finish(self, rank: Rank, *, spent: bool) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        with self._lock:
            del self._running[threading.get_ident()]
            self.send(_status(rank, finished=True, spent=spent))

    def give_up(self, failure: Raised) -> None:
        self.send(failure)
        self.send(Status(failure.rank, True, {}, (), Notes(), spent=True))

    def _note_warning(
        self, message: Any, category: type, filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        running = dict(self._running)
        # An autograd thread warns on behalf of the process's only rank.
        entry = running.get(threading.get_ident()) or next(iter(running.values()), None)
        if entry is not None and len(entry[0].notes.warnings) < _MOST_WARNINGS:
            entry[0].notes.warnings.append(RankWarning(category.__name__, str(message), filename, lineno))

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._lock:
                for thread, (rank, since) in self._running.items():
                    if time.monotonic() - since > _HEARTBEAT_SECONDS:
                        self.send(self._whereabouts(rank, thread))

    def _whereabouts(self, rank: Rank, thread: int) -> Status:
        frames = sys._current_frames()
        stack = _format_stack(frames[thread])
        if rank.seat.mode is Mode.THREAD:
            return _status(
                rank, finished=False, stack=stack, blocked=is_in_threaded_collective(frames[thread])
            )
        for other, frame in frames.items():
            # On an accelerator, backward hooks run in a thread of the autograd engine.
            if other not in (thread, threading.get_ident()):
                stack += f"In another thread:\n{_format_stack(frame)}"
        return _status(rank, finished=False, stack=stack)


def _format_stack(frame: FrameType) -> str:
    return "".join(traceback.format_list(from_case_on(traceback.extract_stack(frame))))


def _status(rank: Rank, *, finished: bool, **details: Any) -> Status:
    notes = copy(rank.notes)
    notes.features = set(notes.features)  # the rank goes on changing its own while this is pickled
    recent = tuple(rank.trace.collectives[-_RECENT_COLLECTIVES:])
    return Status(rank.index, finished, dict(rank.trace.counts), recent, notes, **details)
