"""What the long commands show while they work, and when they end or are interrupted."""

import signal
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from fsdp_conformance.report.pace import Pace

T = TypeVar("T")
GOOD = ("caught", "accepted", "equivalent", "unspecified", "can-fail")


class Tally:
    def __init__(self, progress: Progress) -> None:
        self.outcomes = Counter[str]()
        self._progress = progress

    def add(self, outcome: str, text: str) -> None:
        self.outcomes[outcome] += 1
        self._progress.console.print(
            Text.assemble((f"{outcome:<11} ", "green" if outcome in GOOD else "red"), text)
        )

    @contextmanager
    def counting(self, total: int, things: str) -> Iterator[Callable[[], None]]:
        """Yields what to call after each of them. A terminal gets a bar, and a log a line now and then."""
        task, pace, done = self._progress.add_task(things, total=total), Pace(total, things), 0

        def advance() -> None:
            nonlocal done
            done += 1
            self._progress.advance(task)
            if self._progress.disable and (line := pace.line_if_due(done)):
                print(line, file=sys.stderr, flush=True)

        yield advance
        self._progress.remove_task(task)

    def track(self, items: Collection[T], things: str) -> Iterator[T]:
        with self.counting(len(items), things) as advance:
            for item in items:
                yield item
                advance()

    @property
    def status(self) -> int:
        """What needs an absent extra is left out, as in a run; but that alone proves nothing."""
        judged = set(self.outcomes) - {"left-out"}
        return int(bool(self.outcomes) and not (judged and judged <= set(GOOD)))


@contextmanager
def tallying() -> Iterator[Tally]:
    console, ending = Console(highlight=False, soft_wrap=True), ""
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=3600,
    )
    tally = Tally(progress)
    try:
        with sigterm_interrupts(), progress:
            yield tally
    except KeyboardInterrupt:
        ending = ", until it was interrupted"
        raise
    finally:
        if tally.outcomes:
            print(", ".join(f"{count} {name}" for name, count in sorted(tally.outcomes.items())) + ending)


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """That is how CI and cluster managers cancel a job."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
