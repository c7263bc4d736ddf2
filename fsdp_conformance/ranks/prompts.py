"""Takes the prompts of ranks' debuggers to the user, one rank at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from fsdp_conformance.ranks.messages import DebuggerCommand, Prompt

#: How long the others wait for a rank that is stepping. After that, it may be waiting for them.
_FOCUS_SECONDS = 2.0
#: Makes a context in which `print` and `input` reach the user.
Terminal = Callable[[], AbstractContextManager[object]]


class Prompts:
    """Those of one attempt. `now` is the time on the inbox's clock, which stands still at a prompt."""

    def __init__(self, terminal: Terminal = nullcontext) -> None:
        self._terminal = terminal
        self._waiting: list[tuple[int, Prompt]] = []
        self._focus: int | None = None
        self._focus_ends = 0.0
        self._has_quit = False

    @property
    def are_open(self) -> bool:
        return bool(self._waiting)

    def add(self, worker: int, prompt: Prompt) -> None:
        if not prompt.resumes:
            self._waiting.append((worker, prompt))
        elif prompt.rank == self._focus:
            self._focus = None

    def answer(self, now: float) -> Iterator[tuple[int, DebuggerCommand]]:
        is_free = self._focus is None or now > self._focus_ends or self._has_quit
        due = [each for each in self._waiting if each[1].rank == self._focus or is_free]
        if due:
            worker, prompt = entry = min(due, key=lambda each: (each[1].rank != self._focus, each[1].rank))
            self._waiting.remove(entry)
            self._focus, self._focus_ends = prompt.rank, now + _FOCUS_SECONDS
            yield worker, DebuggerCommand("quit" if self._has_quit else self._ask(prompt))

    def _ask(self, prompt: Prompt) -> str:
        printed, newline, question = prompt.text.rpartition("\n")
        with self._terminal():
            print(printed, end=newline)
            try:
                line = input(question)
            except (EOFError, OSError):  # Nobody is there, as in CI.
                line = "quit"
        self._has_quit = line.strip() in ("q", "quit", "exit")
        return line
