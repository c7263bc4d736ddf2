"""pdb on a rank. Its prompts go to the runner, which has the terminal, and the commands come back."""

import io
import pdb
import sys
import threading
from bdb import BdbQuit
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any

from fsdp_conformance.ranks.messages import DebuggerCommand, Prompt

_Talk = Callable[[Prompt], DebuggerCommand | None]


class Debugger:
    """One for each worker. `rank` says which one the calling thread is."""

    def __init__(
        self, send: Callable[[Prompt], None], receive: Callable[[], DebuggerCommand], rank: Callable[[], int]
    ) -> None:
        self._send, self._receive, self._rank = send, receive, rank
        self._lock = threading.Lock()  # Threaded ranks share one connection.

    def install(self) -> None:
        """`breakpoint()` calls this function too, and so still heeds `PYTHONBREAKPOINT`."""
        pdb.set_trace = self._set_trace

    def post_mortem(self, error: BaseException) -> None:
        session = _Session(self._rank(), self._talk)
        session.message(f"{type(error).__name__}: {error}")
        session.reset()
        with suppress(BdbQuit):
            session.interaction(None, error.__traceback__)

    def _set_trace(self, **_: Any) -> None:
        _Session(self._rank(), self._talk).set_trace(sys._getframe(1))

    def _talk(self, prompt: Prompt) -> DebuggerCommand | None:
        with self._lock:
            self._send(prompt)
            return None if prompt.resumes else self._receive()


class _Session(pdb.Pdb):
    def __init__(self, rank: int, talk: _Talk) -> None:
        self._rank, self._talk, self._printed = rank, talk, io.StringIO()
        super().__init__(stdin=self, stdout=self._printed, nosigint=True)  # type: ignore[arg-type]
        self.prompt = f"(Pdb rank {rank}) "

    def readline(self) -> str:
        command = self._talk(Prompt(self._rank, self._take_printed()))
        return f"{command.line}\n" if command else ""

    def onecmd(self, line: str) -> bool:
        with redirect_stdout(self._printed):
            return super().onecmd(line)

    def set_continue(self) -> None:
        self._talk(Prompt(self._rank, self._take_printed(), resumes=True))
        super().set_continue()

    def set_quit(self) -> None:
        sys.settrace(None)
        raise BdbQuit("the debugger was quit, so the case was not judged")

    def do_quit(self, arg: str) -> bool:
        self.set_quit()  # Newer versions of pdb would ask first, and then exit.
        return True

    do_q = do_exit = do_quit

    def _take_printed(self) -> str:
        text = self._printed.getvalue()
        self._printed.seek(0)
        self._printed.truncate()
        return text
