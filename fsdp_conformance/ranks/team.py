"""The workers of one world, which run one case at a time."""

import itertools
from collections.abc import Generator

from fsdp_conformance.judging import diagnosis
from fsdp_conformance.judging.attempt import Attempt, Death, Raised, RankStatus
from fsdp_conformance.ranks import messages
from fsdp_conformance.ranks.cluster.link import SILENCE_SECONDS
from fsdp_conformance.ranks.inbox import Inbox
from fsdp_conformance.ranks.node import Node
from fsdp_conformance.ranks.prompts import Prompts
from fsdp_conformance.ranks.watch import Watch
from fsdp_conformance.trial.job import CaseJob, Mode, WorkerConfig

#: For killed workers to end. Longer than a node may be silent, so that its loss is not taken for a hang.
_END_SECONDS = SILENCE_SECONDS + 5.0
_worker_numbers = itertools.count()


class Team:
    def __init__(self, configs: list[tuple[Node, WorkerConfig]], inbox: Inbox) -> None:
        self._inbox = inbox
        self._mail: list[messages.FromWorker] | None = None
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
            inbox.recipients[number] = self._receive
            node.send(messages.Start(number, config))

    def run(self, job: CaseJob, timeout: float, prompts: Prompts) -> Generator[None, None, Attempt]:
        """Yields whenever it needs the inbox to deliver more."""
        self.usable, self._mail = False, []
        attempt = Attempt(self.ranks)
        if not self._needs_rendezvous:
            self._broadcast(job)
        starting = len(self.members) if self._new else 0
        watch = Watch(attempt, timeout, starting, self._inbox, patient=bool(job.trigger))
        while attempt.unfinished and not watch.should_stop():
            yield
            for received in self._take_mail():
                self._take(received, attempt, job)
                watch.heard(received.message)
                if isinstance(received.message, messages.Prompt):
                    prompts.add(received.worker, received.message)
            if prompts.are_open:
                watch.start_again()
            for worker, command in prompts.answer(self._inbox.clock):
                self.members[worker][0].send(messages.ToWorker(worker, command))
        self._new, attempt.never_started = False, watch.starting > 0
        if attempt.unfinished:
            yield from self._stop_and_collect(attempt, watch)
        else:
            self.usable = self._is_fit(attempt)
        self._mail, attempt.seconds = None, self._inbox.clock - watch.started
        return attempt

    def disband(self) -> None:
        for number in self.members:
            del self._inbox.recipients[number]
        for number in self._alive:
            self.members[number][0].send(messages.Kill(number))
        self._alive.clear()

    def _receive(self, received: messages.FromWorker) -> None:
        if self._mail is not None:
            self._mail.append(received)
        elif isinstance(received.message, messages.Exited):  # from an idle team, only a death matters
            self.usable = False

    def _take_mail(self) -> list[messages.FromWorker]:
        mail, self._mail = self._mail, []
        return mail or []

    def _broadcast(self, message: CaseJob | messages.StorePort) -> None:
        for number, (node, _) in self.members.items():
            node.send(messages.ToWorker(number, message))

    def _take(self, received: messages.FromWorker, attempt: Attempt, job: CaseJob) -> None:
        message, config = received.message, self.members[received.worker][1]
        attempt.outputs[config.rank] += received.output
        if isinstance(message, messages.StorePort):
            self._needs_rendezvous = False
            self._broadcast(message)
            self._broadcast(job)
        elif isinstance(message, RankStatus):
            attempt.statuses[message.rank] = message
        elif isinstance(message, Raised):
            attempt.events.append(message)
        elif isinstance(message, messages.Exited):
            self._alive.discard(received.worker)
            # Threads die together.
            dead = attempt.unfinished if config.mode is Mode.THREAD else [config.rank]
            attempt.events += [Death(rank, message.code) for rank in dead]

    def _is_fit(self, attempt: Attempt) -> bool:
        """An engine that has raised may be in any state. One whose result was wrong has not noticed."""
        is_calm = all(
            isinstance(e, Raised) and (e.difference or not e.verdict.is_failure) for e in attempt.events
        )
        unspoilt = not any(status.spent for status in attempt.statuses.values())
        return is_calm and unspoilt and not self._single_use and diagnosis.are_in_step(attempt.statuses)

    def _stop_and_collect(self, attempt: Attempt, watch: Watch) -> Generator[None, None, None]:
        """Kill the workers, and wait for what they had printed."""
        # A silent rank may hold the interpreter's lock; only a signal gets a stack out of that.
        silent = set(watch.silent_ranks()) if attempt.hang else set()
        for number in self._alive:
            node, config = self.members[number]
            node.send(messages.Kill(number, dump_stacks=config.rank in silent))
        deadline = self._inbox.clock + _END_SECONDS
        while self._alive and self._inbox.clock < deadline:
            yield
            for received in self._take_mail():
                attempt.outputs[self.members[received.worker][1].rank] += received.output
                if isinstance(received.message, messages.Exited):
                    self._alive.discard(received.worker)
