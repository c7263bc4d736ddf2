"""Ctrl-C, SIGTERM and SIGHUP as a request to stop, so that the check still reports whenever they arrive."""

import mmap
import signal
from typing import Any


class Interruption:
    """A second signal ends the check at once. Forks of this process see the request too."""

    def __init__(self) -> None:
        self._flag = mmap.mmap(-1, 1)
        self._handlers: dict[signal.Signals, Any] = {}

    @property
    def is_requested(self) -> bool:
        return bool(self._flag[0])

    def __enter__(self) -> "Interruption":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, *_: object) -> None:
        if self.is_requested:
            raise KeyboardInterrupt
        self._flag[0] = 1
