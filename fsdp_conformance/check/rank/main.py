"""One rank of the script: the environment that torchrun would give it, the observers, and the script."""

import atexit
import faulthandler
import gc
import io
import os
import random
import re
import runpy
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NoReturn

import numpy
import torch

from fsdp_conformance import sim
from fsdp_conformance.check.launch.lines import LOCAL_RANK, Launch
from fsdp_conformance.check.launch.sizes import Sizes
from fsdp_conformance.check.launch.torchrun import become_rank
from fsdp_conformance.check.rank import entry_points, lines
from fsdp_conformance.check.rank.landmarks import mark_landmarks
from fsdp_conformance.check.rank.layout import CannotFollow
from fsdp_conformance.check.rank.limit import StepLimit
from fsdp_conformance.check.rank.loop import Loop
from fsdp_conformance.check.rank.recorder import Recorder
from fsdp_conformance.check.records import Ended, Issued, Job, Purpose, Unchecked
from fsdp_conformance.check.rules import COMPARED
from fsdp_conformance.check.shadow.comparer import Comparer
from fsdp_conformance.observe.collectives import TRACE
from fsdp_conformance.ranks.processes import renew_thread_pool, stop_preempting
from fsdp_conformance.sandbox.kernel import die_with_parent
from fsdp_conformance.sim.cuda_redirect import translate_arguments_of


def serve(
    job: Job, sizes: Sizes, rank: int, limit: StepLimit, listener: socket.socket, connection: Connection
) -> None:
    store, words = enter_rank(job, sizes, rank, listener)
    _Rank(job, rank, limit, connection).run(words)
    del store


def enter_rank(job: Job, sizes: Sizes, rank: int, listener: socket.socket) -> tuple[object, list[str]]:
    """Makes this new process that rank. Returns the store, which must be kept, and the script's words."""
    assert isinstance(job.line, Launch)
    die_with_parent(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # and not the watcher's
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    stop_preempting()
    renew_thread_pool()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    atexit._clear()
    is_virtual = job.line.has_virtual_local_rank
    store = become_rank(rank, sizes, job.device, listener, str(job.scratch), is_virtual=is_virtual)
    return store, [word.replace(LOCAL_RANK, os.environ["LOCAL_RANK"]) for word in job.line.words]


class _Rank:
    def __init__(self, job: Job, rank: int, limit: StepLimit, connection: Connection) -> None:
        self._job, self._rank, self._connection = job, rank, connection
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._has_ended = False
        self._loop: Loop = (
            Comparer(job, rank, self._send, self._stop)
            if job.purpose is Purpose.SHADOW
            else Recorder(job, rank, self._send, self._stop, limit)
        )

    def run(self, words: list[str]) -> None:
        self._prepare()
        ended = Ended(has_sharded=False)
        try:
            _run_program(words)
        except CannotFollow as why:
            self._send(Unchecked(COMPARED, str(why)))
        except SystemExit as leaving:
            # Hydra and many a `main` turn an exception into a status.
            ended = _describe(leaving.__context__ or leaving) if leaving.code else ended
        except BaseException as error:
            ended = _describe(error)
        if os.getpid() != self._pid:  # a child that the script forked
            os._exit(0)
        self._end(ended)

    def _prepare(self) -> None:
        job = self._job
        if job.api_modules and job.purpose is not Purpose.SHADOW:
            entry_points.use_engine(job.api_modules)
            if job.device == sim.DEVICE_TYPE:
                translate_arguments_of(entry_points.wrapper_class(), "__init__")
        if job.purpose is Purpose.FIRST:
            mark_landmarks(self._send, self._loop.compared_with_best)
        _run_compiled_code_eagerly()
        # Unless the script seeds them, ranks differ, as under torchrun; and two runs must not.
        _seed(job.seed, 0 if job.purpose is Purpose.SAME_SEED else self._rank)
        self._loop.install()
        TRACE.listener = self._report_collectives

    def _send(self, message: object) -> None:
        if os.getpid() == self._pid and not self._has_ended:
            with self._lock:
                self._connection.send(message)

    def _report_collectives(self) -> None:
        while TRACE.collectives:
            collective = TRACE.collectives.pop(0)
            by_engine = any(lines.is_engine(frame.f_code.co_filename) for frame in lines.frames())
            self._send(Issued(collective, self._loop.step, lines.current_line(), by_engine))
            self._loop.count(collective)

    def _stop(self) -> NoReturn:
        """The script is left where it is. An exception would not get past a bare `except`."""
        self._end(Ended(has_sharded=False, was_cut_short=True))

    def _end(self, ended: Ended) -> NoReturn:
        self._loop.close()
        if has_finished := not (ended.was_cut_short or ended.error):
            self._loop.finish()
        self._send(replace(ended, has_sharded=bool(self._loop.models.calls)))
        self._has_ended = True
        if self._job.files_matter and self._job.purpose is Purpose.FIRST:
            _clean_up_like_python()
        elif self._job.purpose is Purpose.FIRST and has_finished:
            _await_threads()  # their files are read back
        self._connection.send(None)
        while True:  # A peer may still need this rank's store, or what it has sent.
            with suppress(BaseException):
                threading.Event().wait()


def _describe(error: BaseException) -> Ended:
    frames = traceback.extract_tb(error.__traceback__)
    line = lines.choose_line((frame.filename, frame.lineno or 0) for frame in reversed(frames))
    own = next((i for i, frame in enumerate(frames) if lines.choose_line([(frame.filename, 0)])), len(frames))
    summary = traceback.format_exception_only(error)
    text = lines.shorten("".join([*traceback.format_list(frames[own:]), *summary]))
    message = next(filter(re.compile(r"\S").match, summary), summary[-1]).strip()
    in_engine = bool(frames) and lines.is_engine(frames[-1].filename)
    return Ended(False, message.partition("\n")[0] + " (in the engine)" * in_engine, line, text)


def _seed(seed: int, rank: int) -> None:
    own = (seed * 1_000_003 + 7919 * (rank + 1)) % 2**32
    for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
        set_seed(own)
    # Where `default_rng()` would ask the system.
    numpy.random.bit_generator.randbits = random.Random(own + 1).getrandbits  # type: ignore[attr-defined]


def _run_compiled_code_eagerly() -> None:
    """Compiled kernels draw other random numbers and round otherwise, and `sim` has no compiler."""
    compile_with = torch.compile

    def compile_lazily(model: Any = None, **_: Any) -> Any:
        return compile_with(model, backend="eager")  # the default backend takes seconds to import

    torch.compile = compile_lazily  # type: ignore[assignment]
    torch.compiler.set_stance("force_eager")


def _run_program(words: list[str]) -> None:
    """As `python WORDS...` would."""
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        return
    main = sys.modules["__main__"] = ModuleType("__main__")
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.path.insert(0, "")
        exec(words[1], vars(main))
        return
    sys.argv, main.__file__ = words, os.path.abspath(words[0])
    sys.path.insert(0, os.path.dirname(os.path.realpath(words[0])))
    main.__loader__ = SourceFileLoader("__main__", main.__file__)
    main.__loader__.exec_module(main)


def _await_threads() -> None:
    with suppress(Exception):
        threading._shutdown()  # type: ignore[attr-defined]


def _clean_up_like_python() -> None:
    """Lets a background save finish, and open files be flushed."""
    _await_threads()
    atexit._run_exitfuncs()
    gc.collect()
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with suppress(Exception):
                each.flush()
