"""The workers of one world, and the watch kept over them while they run a case."""

import itertools
import time
from collections.abc import Iterable
from multiprocessing.connection import wait
from typing import Any

from fsdp_conformance.judging import diagnosis
from fsdp_conformance.judging.attempt import Attempt, Death, Raised, Status
from fsdp_conformance.ranks import messages
from fsdp_conformance.ranks.cluster.link import SILENCE_SECONDS
from fsdp_conformance.ranks.node import Node
from fsdp_conformance.trial.job import Job, Mode, WorkerConfig

#: After a rank has failed or died, how long the others get to tell their side.
_GRACE_SECONDS = 0.7
#: How long ranks must stand still, each waiting for another, to count as deadlocked.
_DEADLOCK_SECONDS = 1.5
#: Beyond the case's timeout, for workers that have yet to start.
_START_SECONDS = 30.0
#: For killed workers to end. Longer than a node may be silent, so that its loss is not taken for a hang.
_END_SECONDS = SILENCE_SECONDS + 5.0
_worker_numbers = itertools.count()


class Team:
    def __init__(self, configs: list[tuple[Node, WorkerConfig]]) -> None:
        self.members = {next(_worker_numbers): member for member in configs}
        first = configs[0][1]
        self.ranks = (
            list(range(first.world_size)) if first.mode is Mode.THREAD else [s.rank for _, s in configs]
        )
        self.usable = True
        self._new = True
        self._needs_rendezvous = first.mode in (Mode.PROCESS, Mode.BARE)
        self._single_use = first.mode is Mode.BARE
        self._alive = set(self.members)
        for number, (node, config) in self.members.items():
            node.send(messages.Start(number, config))

    def run(self, job: Job, timeout: float, inbox: "Inbox") -> Attempt:
        self.usable = False
        attempt = Attempt(self.ranks)
        if not self._needs_rendezvous:
            self._broadcast(job)
        watch = _Watch(attempt, timeout, len(self.members) if self._new else 0, patient=bool(job.trigger))
        while attempt.unfinished and not watch.should_stop():
            for received in inbox.collect(self, 0.1):
                self._take(received, attempt, job)
                watch.heard(received.message)
        self._new = False
        if attempt.unfinished:
            self._stop_and_collect(attempt, watch, inbox)
        else:
            self.usable = self._is_fit(attempt)
        return attempt

    def disband(self) -> None:
        for number in self._alive:
            self.members[number][0].send(messages.Kill(number))
        self._alive.clear()

    def _broadcast(self, message: Job | messages.Rendezvous) -> None:
        for number, (node, _) in self.members.items():
            node.send(messages.Forward(number, message))

    def _take(self, received: messages.FromWorker, attempt: Attempt, job: Job) -> None:
        message, config = received.message, self.members[received.worker][1]
        attempt.outputs[config.rank] += received.output
        if isinstance(message, messages.Rendezvous):
            self._needs_rendezvous = False
            self._broadcast(message)
            self._broadcast(job)
        elif isinstance(message, Status):
            attempt.statuses[message.rank] = message
        elif isinstance(message, Raised):
            attempt.events.append(message)
        elif isinstance(message, messages.Exited):
            self._alive.discard(received.worker)
            # Threads die together.
            dead = attempt.unfinished if config.mode is Mode.THREAD else [config.rank]
            attempt.events += [Death(rank, message.code) for rank in dead]

    def _is_fit(self, attempt: Attempt) -> bool:
        only_declined = all(isinstance(e, Raised) and not e.verdict.is_failure for e in attempt.events)
        unspoilt = not any(status.spent for status in attempt.statuses.values())
        return only_declined and unspoilt and not self._single_use and diagnosis.are_in_step(attempt.statuses)

    def _stop_and_collect(self, attempt: Attempt, watch: "_Watch", inbox: "Inbox") -> None:
        """Kill the workers, and wait for what they had printed."""
        # A silent rank may hold the interpreter's lock; only a signal gets a stack out of that.
        silent = set(watch.silent_ranks()) if attempt.hang else set()
        for number in self._alive:
            node, config = self.members[number]
            node.send(messages.Kill(number, dump_stacks=config.rank in silent))
        deadline = time.monotonic() + _END_SECONDS
        while self._alive and time.monotonic() < deadline:
            for received in inbox.collect(self, 0.1):
                attempt.outputs[self.members[received.worker][1].rank] += received.output
                if isinstance(received.message, messages.Exited):
                    self._alive.discard(received.worker)


class Inbox:
    """Sorts the nodes' messages. One team runs at a time; from an idle one, only a death matters."""

    def __init__(self, nodes: list[Node], teams: Iterable[Team]) -> None:
        self._nodes: dict[Any, Node] = {node.connection: node for node in nodes}
        self._teams = teams

    def collect(self, running: Team | None, timeout: float) -> list[messages.FromWorker]:
        collected = []
        while ready := wait(list(self._nodes), timeout):
            timeout = 0
            for connection in ready:
                received = self._nodes[connection].receive()
                if not isinstance(received, messages.FromWorker):
                    continue
                if running is not None and received.worker in running.members:
                    collected.append(received)
                elif isinstance(received.message, messages.Exited):
                    for team in self._teams:
                        team.usable &= received.worker not in team.members
        for node in self._nodes.values():
            node.check_alive()
        return collected


class _Watch:
    """Decides when to stop waiting for a job."""

    def __init__(self, attempt: Attempt, timeout: float, starting: int, *, patient: bool) -> None:
        self.attempt = attempt
        self.timeout = timeout
        #: A refusal counts only if every rank raises, so a slow rank must not be cut off.
        self.patient = patient
        self.started = self.last_progress = time.monotonic()
        self.deadline = self.started + timeout + (_START_SECONDS if starting else 0)
        #: How many workers have yet to start.
        self.starting = starting
        self.grace_ends = float("inf")
        self.last_heard: dict[int, float] = {}
        self.positions: dict[int, object] = {}

    def heard(self, message: object) -> None:
        now = time.monotonic()
        if isinstance(message, messages.Joined):
            self.starting -= 1
            if not self.starting:
                self.deadline = now + self.timeout
        elif isinstance(message, Status):
            self.last_heard[message.rank] = now
            position = (message.counts, message.stack, message.blocked_in, message.finished)
            if self.positions.get(message.rank) != position:
                self.positions[message.rank], self.last_progress = position, now
        if any(self._is_decisive(event) for event in self.attempt.events):
            self.grace_ends = min(self.grace_ends, now + _GRACE_SECONDS)

    def silent_ranks(self) -> list[int]:
        now = time.monotonic()
        return [rank for rank in self.attempt.unfinished if now - self.last_heard.get(rank, self.started) > 1]

    def should_stop(self) -> bool:
        now, attempt = time.monotonic(), self.attempt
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
