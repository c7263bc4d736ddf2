"""The step after which all ranks of a run stop."""

import mmap
import time

from fsdp_conformance.check.records import Job

_WIDTH = 8


class StepLimit:
    """The ranks are forked with it, and share it in memory: a collective would disturb the script."""

    def __init__(self, job: Job) -> None:
        self._job, self._shared = job, mmap.mmap(-1, _WIDTH)
        self._first_step = 0.0
        self._set(0 if job.goes_on else job.steps)

    def is_reached(self, steps: int) -> bool:
        return 0 < self._get() <= steps

    def note_step(self, steps: int) -> None:
        """When time is up, one more step is made: no rank can have finished that one without this rank."""
        self._first_step = self._first_step or time.monotonic()
        if not self._get() and time.monotonic() - self._first_step > self._job.seconds:
            self._set(max(steps + 1, self._job.steps))

    def _get(self) -> int:
        return int.from_bytes(self._shared[:], "little")

    def _set(self, steps: int) -> None:
        self._shared[:] = steps.to_bytes(_WIDTH, "little")
