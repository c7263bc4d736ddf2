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
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy
import torch
import torch.distributed as dist

from fsdp_conformance import sim
from fsdp_conformance.observe.collectives import TRACE
from fsdp_conformance.ranks.processes import die_with_parent, renew_thread_pool, stop_preempting
from fsdp_conformance.script.rank import entry_points, lines
from fsdp_conformance.script.rank.files import Layer
from fsdp_conformance.script.rank.layout import CannotFollow
from fsdp_conformance.script.rank.loop import Enough, Loop
from fsdp_conformance.script.rank.races import watch_races
from fsdp_conformance.script.rank.recorder import Recorder
from fsdp_conformance.script.records import Ended, Issued, Job, Unchecked
from fsdp_conformance.script.rules import COMPARED, Rule
from fsdp_conformance.script.shadow.comparer import Comparer
from fsdp_conformance.sim.cuda_redirect import translate_arguments_of

HOST = "127.0.0.1"


def serve(job: Job, rank: int, listener: socket.socket, connection: Connection) -> None:
    die_with_parent(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # and not the watcher's
    stop_preempting()
    renew_thread_pool()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    atexit._clear()
    store = _stand_in_for_torchrun(job, rank, listener)
    _Rank(job, rank, connection).run()
    del store


class _Rank:
    def __init__(self, job: Job, rank: int, connection: Connection) -> None:
        self._job, self._rank, self._connection = job, rank, connection
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._observers = ExitStack()
        self._has_ended = False
        self._loop: Loop = (Comparer if job.is_shadow else Recorder)(job, rank, self._send, self._end)

    def run(self) -> None:
        self._prepare()
        try:
            _run_target(self._job)
        except Enough:
            pass
        except CannotFollow as why:
            self._send(Unchecked(COMPARED, str(why)))
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                self._end(error)
        if os.getpid() != self._pid:  # a child that the script forked
            os._exit(0)
        self._end()
        if not self._job.is_shadow:
            _clean_up_like_python()
        self._connection.send(None)
        # A peer may still need this rank's store, or what it has sent.
        threading.Event().wait()

    def _prepare(self) -> None:
        job, layer = self._job, Layer(self._job.scratch)
        if job.is_shadow:
            os.environ.update(WANDB_MODE="disabled", TMPDIR=tempfile.mkdtemp(dir=job.scratch))
            tempfile.tempdir = None
            layer.divert()
        else:
            layer.note_changes()
            if job.api_modules:
                entry_points.use_engine(job.api_modules)
            if job.api_modules and job.device == sim.DEVICE_TYPE:
                translate_arguments_of(entry_points.wrapper_class(), "__init__")
        self._loop.install()
        TRACE.listener = self._report_collectives
        _run_compiled_code_eagerly()
        # Unless the script seeds them, ranks differ, as under torchrun; and the two runs must not.
        seed = (job.seed * 1_000_003 + 7919 * (self._rank + 1)) % 2**32
        for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
            set_seed(seed)
        if job.is_shadow or job.waivers.cover(Rule.RACES):
            return
        if job.device == sim.DEVICE_TYPE:
            self._observers.enter_context(watch_races(self._rank, lambda: self._loop.step, self._send))
        else:
            self._send(Unchecked((Rule.RACES,), "only `--fsdp-device sim` can see races"))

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

    def _end(self, error: BaseException | None = None) -> None:
        self._observers.close()
        has_sharded = bool(self._loop.models.calls)
        self._send(Ended(has_sharded) if error is None else _describe(error, has_sharded))
        self._has_ended = True


def _describe(error: BaseException, has_sharded: bool) -> Ended:
    frames = traceback.extract_tb(error.__traceback__)
    line = lines.choose_line((frame.filename, frame.lineno or 0) for frame in reversed(frames))
    own = next((i for i, frame in enumerate(frames) if lines.choose_line([(frame.filename, 0)])), len(frames))
    summary = traceback.format_exception_only(error)
    text = lines.shorten("".join([*traceback.format_list(frames[own:]), *summary]))
    message = next(filter(re.compile(r"\S").match, summary), summary[-1]).strip()
    in_engine = bool(frames) and lines.is_engine(frames[-1].filename)
    return Ended(has_sharded, message.partition("\n")[0] + " (in the engine)" * in_engine, line, text)


def _stand_in_for_torchrun(job: Job, rank: int, listener: socket.socket) -> dist.Store | None:
    port, size = listener.getsockname()[1], str(job.world_size)
    address = {"MASTER_ADDR": HOST, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    os.environ.update(address, RANK=str(rank), LOCAL_RANK=str(rank), ROLE_RANK=str(rank), GROUP_RANK="0")
    os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, ROLE_WORLD_SIZE=size, GROUP_WORLD_SIZE="1")
    os.environ.update(
        TORCHELASTIC_RUN_ID="check", TORCHELASTIC_RESTART_COUNT="0", TORCHELASTIC_MAX_RESTARTS="0"
    )
    rendezvous = dist.distributed_c10d.rendezvous

    def meet_here(url: str, *args: Any, **kwargs: Any) -> Any:
        """A script's own address would be in use, or open to the network."""
        os.environ.update(address)
        return rendezvous("env://", *args, **kwargs)

    def be_this_rank(fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        if nprocs != job.world_size:
            raise RuntimeError(f"the script starts {nprocs} processes, so give --nproc-per-node {nprocs}")
        fn(rank, *args)

    dist.distributed_c10d.rendezvous = meet_here  # type: ignore[assignment]
    torch.multiprocessing.spawn = be_this_rank  # type: ignore[assignment]
    if rank:
        listener.close()
        return None
    # Our own socket: left to itself, the store listens on every interface.
    return dist.TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _run_compiled_code_eagerly() -> None:
    """Compiled kernels draw other random numbers and round otherwise, and `sim` has no compiler."""
    compile_with = torch.compile

    def compile_lazily(model: Any = None, **_: Any) -> Any:
        return compile_with(model, backend="eager")  # the default backend takes seconds to import

    torch.compile = compile_lazily  # type: ignore[assignment]
    torch.compiler.set_stance("force_eager")


def _run_target(job: Job) -> None:
    sys.argv = [job.target, *job.arguments]
    if job.is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(job.target, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(job.target)))
        runpy.run_path(os.path.abspath(job.target), run_name="__main__")


def _clean_up_like_python() -> None:
    """Lets a background save finish, and open files be flushed."""
    with suppress(Exception):
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    gc.collect()
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with suppress(Exception):
                each.flush()
