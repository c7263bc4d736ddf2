"""What a case can conclude."""

from enum import Enum


class Verdict(str, Enum):
    """The outcome of a case. docs/running.md explains each."""

    PASS = "pass"
    REFUSED = "refused"
    WARN = "warn"
    UNSUPPORTED = "unsupported"
    NOT_RUN = "not-run"
    FAIL = "fail"
    TIMEOUT = "timeout"
    CRASH = "crash"
    ERROR = "error"

    def __str__(self) -> str:
        return self.value

    @property
    def is_failure(self) -> bool:
        return self in (Verdict.FAIL, Verdict.TIMEOUT, Verdict.CRASH, Verdict.ERROR)

    @property
    def is_judged(self) -> bool:
        """Whether the case said anything about the implementation."""
        return self not in (Verdict.UNSUPPORTED, Verdict.NOT_RUN, Verdict.ERROR)
