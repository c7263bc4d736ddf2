"""Takes a case to its verdict, on teams of ranks."""

import itertools
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.judging.attempt import Attempt
from fsdp_conformance.judging.operators import excused_for_operator
from fsdp_conformance.judging.refusals import judge_refusable
from fsdp_conformance.judging.verdict import judge, root_cause
from fsdp_conformance.observe.records import RankWarning
from fsdp_conformance.programs.rows import Offer, Rows
from fsdp_conformance.ranks.cluster.agreement import check_alike
from fsdp_conformance.ranks.inbox import Inbox
from fsdp_conformance.ranks.line_search import LineSearch
from fsdp_conformance.ranks.messages import Machine, Preload
from fsdp_conformance.ranks.node import LocalNode, Node
from fsdp_conformance.ranks.pool import Pool, must_share
from fsdp_conformance.ranks.programs import ProgramJudge, rows_for
from fsdp_conformance.ranks.prompts import Prompts, Terminal
from fsdp_conformance.ranks.schedule import Schedule
from fsdp_conformance.ranks.trimming import Trimmer
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.spec.clause import Level
from fsdp_conformance.spec.errors import NeedsOwnDevices, NotRun, SetupError, Unsupported, type_name
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.job import CaseJob, Mode
from fsdp_conformance.trial.settings import Settings

#: A case's result, and the attempt that decided it.
_Outcome = tuple[CaseResult, Attempt]
_NO_ROW = "the adapter's claims take fewer generated programs"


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
        #: The class of the last case's exception and its bases, by name.
        self.raised_types: tuple[str, ...] = ()
        #: By case, the marks of the functions that it ran. Whoever reads an entry removes it.
        self.functions: dict[str, frozenset[str]] = {}
        #: The state of the files that ranks have imported, until it is read.
        self.files: dict[str, str] = {}
        self.terminal: Terminal = nullcontext
        self._progress = progress
        self._machines: list[Machine] = []
        inbox = Inbox(self.nodes)
        self._pool = Pool(self.nodes, inbox, settings.jobs)
        self._schedule = Schedule(self._explain, inbox, settings.jobs)
        self._lines, self._trimmer = LineSearch(self._play), Trimmer(self._play)
        self._job_numbers = itertools.count()
        self._preloaded: set[str] = set()
        self._programs: ProgramJudge | None = None
        self._rows: Rows | None = None
        self._load_error: SetupError | None = None
        self._device = ""
        for node in self.nodes:
            node.prepare(settings)

    @property
    def machines(self) -> list[Machine]:
        if self._load_error is not None:  # A fork server says it only once.
            raise self._load_error
        if not self._machines:
            try:
                machines = [node.await_machine(self.settings, self._progress) for node in self.nodes]
            except SetupError as error:
                self._load_error = error
                raise
            check_alike([node.name for node in self.nodes], machines)
            self._machines = machines
        return self._machines

    @property
    def machine(self) -> Machine:
        return self.machines[0]

    @property
    def _is_plain_sim(self) -> bool:
        """Deferred mode, which has no checker, stands in for a real device."""
        return self.machine.device == "sim" and self.machine.has_race_checker

    @property
    def device_count(self) -> int:
        return sum(len(machine.devices) for machine in self.machines)

    @property
    def rows(self) -> Rows:
        if self._rows is None:
            machine = self.machine
            is_pytorchs = list(machine.libraries) == ["torch"]
            offer = Offer(machine.features, machine.device != "cpu", machine.world_sizes, is_pytorchs)
            self._rows = rows_for(self.settings, offer)
        return self._rows

    def use_adapter(self, adapter: str, changed_files: tuple[tuple[str, str], ...] = ()) -> None:
        """Go on with another adapter, without importing torch again. It is loaded beside the earlier ones."""
        self._device = self._device or self.machine.device  # asked once: a change may fail to load
        self.settings = replace(
            self.settings, adapter=adapter, changed_files=changed_files, device=self._device
        )
        self._schedule.plan([])
        self._pool.clear()
        self._machines, self._programs, self._rows, self._load_error = [], None, None, None
        self._lines, self._trimmer = LineSearch(self._play), Trimmer(self._play)
        for node in self.nodes:
            node.prepare(self.settings)

    def preload(self, cases: Sequence[Case]) -> None:
        """Have the fork servers load these cases' files and extras now, rather than each worker later."""
        new = {case.address.file: case for case in cases if case.address.file not in self._preloaded}
        wanted = {case.extra_module for case in cases if case.extra_module and not self.obstacle(case)}
        modules = tuple(sorted(wanted - self._preloaded))
        self._preloaded |= {*new, *modules}
        # Accepting an expectation rewrites its file, which must then be read again.
        rewritten = bool(os.getenv("EXPECTTEST_ACCEPT"))
        suites = tuple(case.address for case in new.values() if case.suite and not rewritten)
        if modules:
            self._pool.clear()  # a new fork costs less than the import
        if new or modules:
            for node in self.nodes:
                node.send(Preload(tuple(sys.path), suites, tuple(new), modules))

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

    def plan(self, cases: Sequence[Case]) -> None:
        """`run` will be called for these in turn, so they may start early, `settings.jobs` at a time."""
        if not self._schedule.knows(cases[0]):
            self.preload(cases)  # a fork server relays nothing while it imports
            self._schedule.plan(cases)

    def run(self, case: Case) -> CaseResult:
        self.machines  # noqa: B018 - the inbox must not take this answer
        result, attempt = self._schedule.result(case)
        self.warnings = list({w: None for s in attempt.statuses.values() for w in s.notes.warnings})
        self.raised_types = getattr(root_cause(attempt), "types", ())
        if result.devices_shared and type_name(NeedsOwnDevices) in self.raised_types:
            result.devices_needed = max(result.world_size, self.device_count + 1)
        self.devices_shared |= result.devices_shared
        return result

    def _explain(self, case: Case) -> Generator[bool | None, None, _Outcome]:
        result, attempt = yield from self._evaluate(case)
        if self.settings.shrinks and not self.settings.post_mortem:
            yield from self._lines.name_lines(case, result)
            yield from self._trimmer.find_needless(case, result, attempt)
        return excused_for_operator(result), attempt

    def _evaluate(self, case: Case) -> Generator[bool | None, None, _Outcome]:
        case = case if case.row is None else case.fitted(self.rows)
        result = self.blank_result(case)
        try:
            self._admit(case)
        except Unsupported as reason:
            return replace(
                result, verdict=Verdict.UNSUPPORTED, message=str(reason), features=list(reason.features)
            ), Attempt([])
        except NotRun as reason:
            result.devices_needed = 0 if case.missing_extra else self._devices_needed(case)
            return replace(result, verdict=Verdict.NOT_RUN, message=str(reason)), Attempt([])
        if Feature.FULL_SIZE in case.features and self.machine.device != "cpu" and not self._is_plain_sim:
            message = "full sizes are judged on sim; add a run with --fsdp-device sim"
            return replace(result, message=message, is_inapplicable=True), Attempt([])
        self.preload([case])
        result.devices_shared = must_share(case, self.machines)
        if case.program is not None:
            self._programs = self._programs or ProgramJudge(self._play, self.settings, self.rows)
            if case.portion is not None:
                result = yield from self._programs.evaluate_scenarios(
                    case, result, lambda c: not self.obstacle(c)
                )
            else:
                result, self.functions[case.id] = yield from self._programs.evaluate(case, result)
            return result, Attempt([])
        if case.level is Level.CORRECT_OR_REFUSED:
            return (yield from judge_refusable(partial(self._play, case), result))
        judge(attempt := (yield from self._play(case)), result)
        if case.level is Level.SHOULD and result.verdict is Verdict.FAIL:
            result.verdict = Verdict.WARN
        return result, attempt

    def close(self) -> None:
        self._schedule.plan([])  # Cases that started early still hold ranks.
        for node in self._own_nodes:
            node.close()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _admit(self, case: Case) -> None:
        machine = self.machine
        if missing := sorted(set(map(str, case.features)) - machine.features):
            raise Unsupported(f"the adapter does not claim {', '.join(missing)}", missing)
        if case.row is not None and self.rows.strength(case.row) is None:
            raise Unsupported(_NO_ROW)
        if case.clauses and machine.world_sizes is not None and case.world_size not in machine.world_sizes:
            raise Unsupported(f"the adapter does not claim world size {case.world_size}")
        if case.missing_extra:
            raise NotRun(f"needs an extra: pip install '.[{case.missing_extra}]' in a checkout")
        if (needed := self._devices_needed(case)) <= self.device_count:
            return
        if needed > case.min_devices:
            raise NotRun(f"needs a device for each of {needed} ranks; this run has {self.device_count}")
        have = f"has {self.device_count}" if self.device_count else f"is on cpu ({machine.device_reason})"
        raise NotRun(f"needs {needed} accelerator device(s); this run {have}")

    def _devices_needed(self, case: Case) -> int:
        cannot_share = self.machine.shared_backend is None or case.mode is Mode.BARE
        if cannot_share and must_share(case, self.machines):
            return max(case.min_devices, case.world_size, self.device_count + 1)
        return case.min_devices

    def _play(
        self, case: Case, trigger: bool | None = None, *, program: str | None = None, **fields: Any
    ) -> Generator[bool | None, None, Attempt]:
        """The keywords are those of `CaseJob`."""
        folder = os.path.join(self.machine.scratch, str(next(self._job_numbers)))
        # From the id, so that a case draws the same numbers alone and in any company. Generated cases
        # share what they find out about a program, so all of them draw alike.
        seed = zlib.crc32(f"{self.settings.seed} {case.id if program is None else ''}".encode())
        job = CaseJob(
            case.id, case.address, seed, folder, tuple(sys.path), trigger, program=program, **fields
        )
        while (team := self._pool.lend(case, self.machines, self.settings)) is None:
            yield True
        try:
            attempt = yield from team.run(job, self.settings.timeout * case.slowness, Prompts(self.terminal))
        finally:
            self._pool.take_back(team, keep=not self.settings.isolate)
            shutil.rmtree(folder, ignore_errors=True)
        self.functions[case.id] = self.functions.get(case.id, frozenset()) | attempt.functions
        for status in attempt.statuses.values():
            self.files |= status.footprint.files
        return attempt
