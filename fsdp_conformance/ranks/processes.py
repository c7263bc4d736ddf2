"""A worker process as its fork server sees it: how it starts, what it prints, how it ends."""

import atexit
import gc
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

#: Bytes kept from each end of a worker's output.
_KEPT = 32 * 1024


def stop_preempting() -> None:
    """With more ranks than cores, gloo's socket thread preempts the thread whose lock it then spins on.

    Batch scheduling, which new threads inherit, makes a small collective about three times as fast.
    """
    with suppress(AttributeError, OSError):  # only Linux has it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def renew_thread_pool() -> None:
    """After a fork PyTorch rebuilds it on first use, and aborts if two autograd threads get there at once."""
    import torch

    torch.set_num_threads(1)


@contextmanager
def imports_frozen() -> Iterator[None]:
    """Keeps the garbage collector off what is imported in here: a million objects that never die.

    Importing torch gets faster, as do later collections and the exit, and forks go on sharing the pages.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(_unfreeze_for_triton)
        if was_enabled:
            gc.enable()


def _unfreeze_for_triton() -> None:
    """Otherwise it reports its frozen objects as leaks at exit, below the verdict."""
    if "triton" in sys.modules:
        gc.unfreeze()


def spawn_module(
    module: str, environment: dict[str, str], output: int
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Run `module.serve(connection)` in a new interpreter and a new session."""
    ours, theirs = Pipe()
    program = (
        "import gc, sys; gc.disable(); sys.path[:] = sys.argv[2:]; "
        f"from multiprocessing.connection import Connection; from {module} import serve; "
        "gc.freeze(); gc.enable(); serve(Connection(int(sys.argv[1])))"
    )
    process = subprocess.Popen(
        [sys.executable, "-c", program, str(theirs.fileno()), *sys.path],
        env=environment,
        pass_fds=[theirs.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    theirs.close()
    return process, ours


class OutputPipe:
    """The read end of a process's stdout and stderr. Keeps only the two ends of a flood."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self.ended = False
        self._data = bytearray()
        self._dropped = 0

    def fileno(self) -> int:
        return self.reader

    def drain(self) -> None:
        with suppress(BlockingIOError):
            for _ in range(16):  # bounded, so that one flooding rank cannot starve the others
                chunk = os.read(self.reader, 1 << 16)
                if not chunk:
                    self.ended = True
                    break
                self._data += chunk
        if len(self._data) > 2 * _KEPT:
            self._dropped += len(self._data) - 2 * _KEPT
            del self._data[_KEPT:-_KEPT]

    def take(self) -> str:
        self.drain()
        if self._dropped:
            self._data[_KEPT:_KEPT] = f"\n[... {self._dropped} bytes left out ...]\n".encode()
        text = self._data.decode(errors="replace")
        self._data, self._dropped = bytearray(), 0
        return text


class WorkerProcess:
    """Leads a process group of its own, so that whatever it starts ends with it."""

    def __init__(self, pid: int, connection: Connection, output: OutputPipe, handle: object = None) -> None:
        os.close(output.writer)
        self.pid = pid
        self.connection = connection
        self.output = output
        self.hung_up = False
        self._was_killed = False
        self._handle = handle  # a dropped `Popen` would reap the process behind our back

    @classmethod
    def fork(cls, serve: Callable[[Connection], None], close_in_child: Iterable[int]) -> "WorkerProcess":
        output = OutputPipe()
        ours, theirs = Pipe()
        sys.stdout.flush()
        pid = os.fork()
        if pid == 0:
            try:
                os.setsid()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.dup2(output.writer, 1)
                os.dup2(output.writer, 2)
                for descriptor in (*close_in_child, output.reader, output.writer):
                    os.close(descriptor)
                ours.close()
                serve(theirs)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()
        return cls(pid, ours, output)

    @classmethod
    def spawn(cls, module: str, environment: dict[str, str]) -> "WorkerProcess":
        output = OutputPipe()
        process, connection = spawn_module(module, environment, output.writer)
        return cls(process.pid, connection, output, process)

    def signal(self, signal_number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal_number)

    def await_end_if_killed(self) -> None:
        if self._was_killed:
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    def kill(self) -> None:
        self._was_killed = True
        self.signal(signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def exit_code(self, *, block: bool = False) -> int | None:
        pid, status = os.waitpid(self.pid, 0 if block else os.WNOHANG)
        if not pid:
            return None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(status)

    def close(self) -> None:
        self.connection.close()
        os.close(self.output.reader)
