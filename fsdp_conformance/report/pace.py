"""How far a long job has got, and how long the rest will take."""

import math
import time

#: For logs, where nothing can be redrawn.
_SECONDS_BETWEEN_LINES = 30.0


class Pace:
    """Assumes that the rest goes as fast as the part since this was made. Without a `total`, time ends it."""

    def __init__(self, total: int | None, things: str, most_seconds: float = math.inf) -> None:
        self._total, self._things, self._most_seconds = total, things, most_seconds
        self._started = self._last_line = time.monotonic()

    def left_after(self, done: int) -> str:
        spent = time.monotonic() - self._started
        by_count = math.inf if self._total is None else spent * (self._total - done) / done
        seconds = max(min(by_count, self._most_seconds - spent), 0)
        return f"about {seconds / 60:.0f} min left" if seconds >= 90 else f"about {seconds:.0f} s left"

    def line_if_due(self, done: int) -> str:
        if done in (0, self._total) or time.monotonic() - self._last_line < _SECONDS_BETWEEN_LINES:
            return ""
        self._last_line = time.monotonic()
        share = done if self._total is None else f"{done} of {self._total}"
        return f"{share} {self._things}, {self.left_after(done)}"
