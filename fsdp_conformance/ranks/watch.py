"""Tells a case that is slow from one that will not finish."""

from fsdp_conformance.judging import diagnosis
from fsdp_conformance.judging.attempt import Attempt, Death, Raised, RankStatus
from fsdp_conformance.ranks import messages
from fsdp_conformance.ranks.inbox import Inbox

#: After a rank has failed or died, how long the others get to tell their side.
_GRACE_SECONDS = 0.7
#: How long ranks must stand still, each waiting for another, to count as deadlocked.
_DEADLOCK_SECONDS = 1.5
#: Beyond the case's timeout, for workers that have yet to start.
_START_SECONDS = 30.0


class Watch:
    """Decides when to stop waiting for a job."""

    def __init__(
        self, attempt: Attempt, timeout: float, starting: int, inbox: Inbox, *, patient: bool
    ) -> None:
        self.inbox = inbox
        self.attempt = attempt
        self.timeout = timeout
        #: A refusal counts only if every rank raises, so a slow rank must not be cut off.
        self.patient = patient
        self.started = self.last_progress = self.inbox.clock
        self.deadline = self.started + timeout + (_START_SECONDS if starting else 0)
        #: How many workers have yet to start.
        self.starting = starting
        self.grace_ends = float("inf")
        self.last_heard: dict[int, float] = {}
        self.positions: dict[int, object] = {}

    def heard(self, message: object) -> None:
        now = self.inbox.clock
        if isinstance(message, messages.Joined):
            self.starting -= 1
            if not self.starting:
                self.deadline = now + self.timeout
        elif isinstance(message, RankStatus):
            self.last_heard[message.rank] = now
            position = (message.counts, message.stack, message.blocked_in, message.finished)
            if self.positions.get(message.rank) != position:
                self.positions[message.rank], self.last_progress = position, now
        if any(self._is_decisive(event) for event in self.attempt.events):
            self.grace_ends = min(self.grace_ends, now + _GRACE_SECONDS)

    def start_again(self) -> None:
        """While a rank is in the debugger, it and those that wait for it are not late."""
        now = self.last_progress = self.inbox.clock
        self.deadline, self.grace_ends = now + self.timeout, float("inf")

    def silent_ranks(self) -> list[int]:
        now = self.inbox.clock
        return [rank for rank in self.attempt.unfinished if now - self.last_heard.get(rank, self.started) > 1]

    def should_stop(self) -> bool:
        now, attempt = self.inbox.clock, self.attempt
        if now > self.grace_ends:
            return True
        all_heard = len(attempt.statuses) == len(attempt.ranks) and not self.silent_ranks()
        if (
            all_heard
            and now - self.last_progress > _DEADLOCK_SECONDS
            and diagnosis.is_deadlocked(attempt.statuses)
        ):
            attempt.hang, attempt.deadlocked = "the ranks are deadlocked", True
        elif now > self.deadline and self.starting:
            attempt.hang = f"the ranks had not started after {self.timeout + _START_SECONDS:g} s"
        elif now > self.deadline:
            attempt.hang = f"not finished after {self.timeout:g} s"
            if silent := self.silent_ranks():
                attempt.hang += f"; {diagnosis.name_ranks(silent)} did not respond"
        return bool(attempt.hang)

    def _is_decisive(self, event: Raised | Death) -> bool:
        if isinstance(event, Death):
            return True
        may_be_refusal = self.patient and event.by_implementation
        return event.verdict.is_failure and not may_be_refusal and event.rank not in self.attempt.unfinished
