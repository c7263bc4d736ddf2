"""Calls a function in a process tree that is confined to a view, and ends the whole tree afterwards.

    caller ── warden (outside: answers the guard's questions, ends the tree) ── the function ── its children

The warden acts when its connection to the caller closes, so the caller may die by any signal.
"""

import os
import select
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

import psutil

from fsdp_conformance.sandbox import kernel, seccomp
from fsdp_conformance.sandbox.guard import Guard
from fsdp_conformance.sandbox.network import Network, cut_off
from fsdp_conformance.sandbox.view import View
from fsdp_conformance.spec.errors import SetupError

T = TypeVar("T")


def call_confined(view: View, network: Network, function: Callable[[], T]) -> tuple[T, list[str]]:
    """The function's result, and what the guard kept it from doing. Raises `Unavailable` before the call."""
    (results, sender), (line, warden_line) = Pipe(duplex=False), Pipe()

    def be_warden() -> None:
        line.close()
        results.close()
        _Warden(view, network, warden_line).serve(function, sender)

    warden = _fork(be_warden)
    sender.close()
    warden_line.close()
    try:
        with results:
            result, error = results.recv()
        line.send(None)
        refusals = line.recv()
    except (EOFError, OSError):
        raise SetupError("The process that watches the script was killed. Did memory run out?") from None
    finally:
        line.close()
        os.waitpid(warden, 0)
    if error is not None:
        raise error
    return result, refusals


class _Warden:
    def __init__(self, view: View, network: Network, caller: Connection) -> None:
        self._view, self._network, self._caller = view, network, caller
        self._guard = Guard(view, network)

    def serve(self, function: Callable[[], object], results: Connection) -> None:
        os.setsid()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)  # unlike SIG_IGN, other programs do not inherit this
        kernel.adopt_orphans()
        ours, theirs = socket.socketpair()
        try:
            self._view.prepare()
            _fork(lambda: self._be_confined(function, results, theirs))
        except Exception as error:
            results.send((None, _portable(error)))
        results.close()
        theirs.close()
        try:
            self._answer_until_dismissed(socket.recv_fds(ours, 1, 1)[1])
        finally:
            _end_descendants()
            self._view.clean_up()
        with suppress(OSError):
            self._caller.send(self._guard.refusals)

    def _answer_until_dismissed(self, listeners: list[int]) -> None:
        poll = select.poll()
        for descriptor in (self._caller.fileno(), *listeners):
            poll.register(descriptor, select.POLLIN)
        while self._caller.fileno() not in (events := dict(poll.poll())):
            for listener, event in events.items():
                if event & select.POLLIN:
                    seccomp.answer(listener, self._guard.rule)
                else:
                    poll.unregister(listener)
        with suppress(EOFError, OSError):
            self._caller.recv()

    def _be_confined(
        self, function: Callable[[], object], results: Connection, warden: socket.socket
    ) -> None:
        self._caller.close()
        try:
            kernel.die_with_parent(signal.SIGKILL)
            listener = self._guard.install()
            socket.send_fds(warden, [b"."], [] if listener is None else [listener])
            if listener is not None:
                os.close(listener)
            self._view.enter(is_guarded=listener is not None)
            if listener is None and self._network is Network.LOOPBACK:
                with suppress(OSError):
                    cut_off()
            tempfile.tempdir = None
            outcome: tuple[object, Exception | None] = function(), None
        except Exception as error:
            outcome = None, _portable(error)
        sys.stdout.flush()
        results.send(outcome)


def _portable(error: Exception) -> Exception:
    is_expected = isinstance(error, SetupError | kernel.Unavailable)
    return error if is_expected else RuntimeError("".join(traceback.format_exception(error)))


def _fork(body: Callable[[], None]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    return os.fork() or _exit_after(body)


def _exit_after(body: Callable[[], None]) -> NoReturn:
    try:
        body()
    except BrokenPipeError:  # the caller has gone
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _end_descendants() -> None:
    """Again and again, since one may fork while the others are killed."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ChildProcessError):
            os.waitpid(-1, 0)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
