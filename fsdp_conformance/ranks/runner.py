"""Runs cases on teams of ranks, keeping a warm team for each kind of world."""

import itertools
import os
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.errors import NotRun, Unsupported
from fsdp_conformance.judging.attempt import Attempt
from fsdp_conformance.judging.diagnosis import name_ranks
from fsdp_conformance.judging.verdict import judge, ranks_that_refused
from fsdp_conformance.observe.records import RankWarning
from fsdp_conformance.ranks.cluster.agreement import check_alike
from fsdp_conformance.ranks.messages import Machine, Preload
from fsdp_conformance.ranks.node import LocalNode, Node, NodeLost
from fsdp_conformance.ranks.team import Inbox, Team
from fsdp_conformance.results import CaseResult
from fsdp_conformance.settings import Settings
from fsdp_conformance.spec.clause import Level
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.job import Job, Mode, WorkerConfig

#: Idle workers hold memory, and on a GPU a context each.
_MOST_WARM_WORKERS = 12


class Runner:
    """Starts its fork server at once; `machine` waits for it. Close it when done.

    `nodes` stand in for that fork server, and remain their giver's to close.
    """

    def __init__(
        self,
        settings: Settings,
        nodes: list[Node] | None = None,
        progress: Callable[[str], None] = lambda line: print(line, file=sys.stderr),
    ) -> None:
        self.settings = settings
        self.nodes = nodes or [LocalNode()]
        self._own_nodes = [] if nodes else self.nodes
        self.devices_shared = False
        #: The last case's warnings, for its caller to raise again.
        self.warnings: list[RankWarning] = []
        self._progress = progress
        self._machines: list[Machine] = []
        #: Least recently used first.
        self._teams: dict[tuple[Mode, int], Team] = {}
        self._inbox = Inbox(self.nodes, self._teams.values())
        self._jobs = itertools.count()
        self._preloaded: set[str] = set()
        for node in self.nodes:
            node.prepare(settings)

    @property
    def machines(self) -> list[Machine]:
        if not self._machines:
            machines = [node.await_machine(self.settings, self._progress) for node in self.nodes]
            check_alike([node.name for node in self.nodes], machines)
            self._machines = machines
        return self._machines

    @property
    def machine(self) -> Machine:
        return self.machines[0]

    @property
    def device_count(self) -> int:
        return sum(len(machine.devices) for machine in self.machines)

    def use_adapter(self, adapter: str) -> None:
        """Go on with another adapter, without importing torch again. It is loaded beside the earlier ones."""
        self.settings = replace(self.settings, adapter=adapter, device=self.machine.device)
        self._retire(list(self._teams))
        self._machines = []
        for node in self.nodes:
            node.prepare(self.settings)

    def preload(self, cases: Iterable[Case]) -> None:
        """Have the fork servers load these cases' files now, rather than each worker later."""
        new = {case.address.file: case for case in cases if case.address.file not in self._preloaded}
        self._preloaded |= new.keys()
        # Accepting an expectation rewrites its file, which must then be read again.
        rewritten = bool(os.getenv("EXPECTTEST_ACCEPT"))
        suites = tuple(case.address for case in new.values() if case.suite and not rewritten)
        if new:
            self._tell_nodes(Preload(tuple(sys.path), suites, tuple(new), ()))

    @staticmethod
    def blank_result(case: Case) -> CaseResult:
        features = sorted(map(str, case.features))
        clauses = [clause.id for clause in case.clauses]
        return CaseResult(case.id, case.suite, clauses, Verdict.NOT_RUN, 0.0, "", case.world_size, features)

    def obstacle(self, case: Case) -> tuple[Verdict, str] | None:
        """Why the case would not even start."""
        try:
            self._admit(case)
        except (Unsupported, NotRun) as reason:
            return Verdict.NOT_RUN if isinstance(reason, NotRun) else Verdict.UNSUPPORTED, str(reason)
        return None

    def run(self, case: Case) -> CaseResult:
        result = self.blank_result(case)
        self.warnings = []
        try:
            self._admit(case)
        except Unsupported as reason:
            return replace(
                result, verdict=Verdict.UNSUPPORTED, message=str(reason), features=list(reason.features)
            )
        except NotRun as reason:
            return replace(result, verdict=Verdict.NOT_RUN, message=str(reason))
        self.preload([case])
        self._preload_extra(case.extra_module)
        result.devices_shared = self._must_share(case)
        started = time.perf_counter()
        attempt = self._play(case, trigger=True if case.level is Level.CORRECT_OR_REFUSED else None)
        judge(attempt, result)
        if case.level is Level.CORRECT_OR_REFUSED:
            result = self._weigh_refusal(case, attempt, result)
        elif case.level is Level.SHOULD and result.verdict is Verdict.FAIL:
            result.verdict = Verdict.WARN
        result.seconds = round(time.perf_counter() - started, 4)
        self.warnings = list({w: None for s in attempt.statuses.values() for w in s.notes.warnings})
        return result

    def close(self) -> None:
        for node in self._own_nodes:
            node.close()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _preload_extra(self, module: str | None) -> None:
        if module is not None and module not in self._preloaded:
            self._preloaded.add(module)
            self._retire(list(self._teams))  # a new fork costs less than the import
            self._tell_nodes(Preload(tuple(sys.path), (), (), (module,)))

    def _tell_nodes(self, message: object) -> None:
        for node in self.nodes:
            node.send(message)

    def _admit(self, case: Case) -> None:
        machine = self.machine
        if missing := sorted(set(map(str, case.features)) - machine.features):
            raise Unsupported(f"the adapter does not claim {', '.join(missing)}", missing)
        if case.clauses and machine.world_sizes is not None and case.world_size not in machine.world_sizes:
            raise Unsupported(f"the adapter does not claim world size {case.world_size}")
        if case.missing_extra:
            raise NotRun(f"needs an extra: pip install '.[{case.missing_extra}]' in a checkout")
        if case.min_devices > self.device_count:
            have = f"has {self.device_count}" if self.device_count else f"is on cpu ({machine.device_reason})"
            raise NotRun(f"needs {case.min_devices} accelerator device(s); this run {have}")
        if self._must_share(case) and (machine.shared_backend is None or case.mode is Mode.BARE):
            raise NotRun(
                f"needs a device for each of {case.world_size} ranks; this run has {self.device_count}"
            )

    def _must_share(self, case: Case) -> bool:
        if case.mode in (Mode.THREAD, Mode.FAKE) or self.machine.device == "cpu":
            return False
        per_node = -(-case.world_size // len(self.nodes))
        return any(len(machine.devices) < per_node for machine in self.machines)

    def _weigh_refusal(self, case: Case, attempt: Attempt, result: CaseResult) -> CaseResult:
        refusers = ranks_that_refused(attempt)
        if not refusers:
            return result
        if refusers != attempt.ranks:
            return replace(result, message=f"only {name_ranks(refusers)} raised: {result.message}")
        if attempt.hang:
            message = f"{attempt.hang}, after every rank had raised: {result.message}"
            return replace(result, verdict=Verdict.TIMEOUT, message=message)
        control = replace(result, difference=None)
        judge(self._play(case, trigger=False), control)
        if control.verdict is Verdict.PASS:
            return replace(result, verdict=Verdict.REFUSED, ranks=[])
        return replace(
            control, message=f"no refusal, as it also fails without the trigger: {control.message}"
        )

    def _play(self, case: Case, trigger: bool | None) -> Attempt:
        folder = os.path.join(self.machine.scratch, str(next(self._jobs)))
        # From the id, so that a case draws the same numbers alone and in any company.
        seed = zlib.crc32(f"{self.settings.seed} {case.id}".encode())
        job = Job(case.address, seed, folder, tuple(sys.path), trigger)
        key = (case.mode, case.world_size)
        team = self._team(key, case)
        try:
            return team.run(job, self.settings.timeout * case.slowness, self._inbox)
        finally:
            if self.settings.isolate or not team.usable:
                with suppress(NodeLost):
                    self._retire([key])
            shutil.rmtree(folder, ignore_errors=True)

    def _team(self, key: tuple[Mode, int], case: Case) -> Team:
        self._inbox.collect(None, 0)
        self._retire([other for other, team in self._teams.items() if not team.usable])
        self._teams[key] = self._teams.pop(key) if key in self._teams else Team(self._configs(case))
        while len(self._teams) > 1 and sum(len(t.members) for t in self._teams.values()) > _MOST_WARM_WORKERS:
            self._retire([min(list(self._teams)[:-1], key=lambda other: other[0] is Mode.PROCESS)])
        return self._teams[key]

    def _retire(self, keys: list[tuple[Mode, int]]) -> None:
        for key in keys:
            self._teams.pop(key).disband()

    def _configs(self, case: Case) -> list[tuple[Node, WorkerConfig]]:
        shared = self._must_share(case)
        self.devices_shared |= shared
        backend = (self.machine.shared_backend if shared else None) or self.machine.backend
        environment = self.machine.log_switch if case.log_switch else {}
        ranks = {Mode.THREAD: [0], Mode.FAKE: [case.world_size - 1]}.get(case.mode, range(case.world_size))
        configs = []
        # Dealt out in turn, so that even a world of two spans the nodes.
        for position, rank in enumerate(ranks):
            turn, place = divmod(position, len(self.nodes))
            devices = self.machines[place].devices
            device_index = devices[turn % len(devices)] if devices else 0
            config = WorkerConfig(
                settings=self.settings,
                mode=case.mode,
                rank=rank,
                world_size=case.world_size,
                local_rank=device_index if devices else turn,
                device=self.machine.device,
                device_index=device_index,
                backend=backend,
                host=self.nodes[0].host,
                environment=environment,
            )
            configs.append((self.nodes[place], config))
        return configs
