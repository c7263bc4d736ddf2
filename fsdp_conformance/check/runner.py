"""Runs the script once, in the sandbox: its command if it has one, then its ranks."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from fsdp_conformance.check.interruption import Interruption
from fsdp_conformance.check.launch import hand_over
from fsdp_conformance.check.launch.command import ask_command, ensure_startup_hook
from fsdp_conformance.check.launch.lines import Command, Launch
from fsdp_conformance.check.launch.sizes import FEWEST_RANKS, fit
from fsdp_conformance.check.life.files import read_back
from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.rank.limit import StepLimit
from fsdp_conformance.check.rank.main import serve
from fsdp_conformance.check.records import Job, Purpose, RankLog, Run
from fsdp_conformance.check.watch import ScriptWatch
from fsdp_conformance.check.written import Written
from fsdp_conformance.ranks.cluster.link import listen
from fsdp_conformance.ranks.node import LOOPBACK, rank_environment
from fsdp_conformance.ranks.supervisor import Supervisor
from fsdp_conformance.sandbox.downloads import cache_folders, keep_downloads
from fsdp_conformance.sandbox.sandbox import Sandbox
from fsdp_conformance.sandbox.view import View
from fsdp_conformance.sim.names import DEVICE_COUNT, DEVICE_COUNT_VARIABLE

T = TypeVar("T")
_STARTS_DIFFERENTLY = "The command starts its ranks differently each time."
#: The launcher's own, which the ranks inherit.
_FROM_LAUNCHER = ("ROLE_NAME", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_MAX_RESTARTS")
#: Not for the ranks: ours, and one that makes Accelerate ask NVIDIA's driver.
_NOT_FOR_RANKS = (hand_over.VARIABLE, hand_over.SIZES, "ACCELERATE_CPU_AFFINITY")


@dataclass
class ScriptRunner:
    sandbox: Sandbox
    say: Callable[[str], None]
    interruption: Interruption
    #: A folder for what the first run writes.
    kept_files: Path | None
    written: Written = field(default_factory=Written)
    #: What the first run has learnt about the command.
    _command: Command | None = None

    @property
    def is_interrupted(self) -> bool:
        return self.interruption.is_requested

    def run(self, job: Job) -> Run:
        is_first = job.purpose is Purpose.FIRST
        if not is_first:
            self.say(job.purpose.value)
        if self.is_interrupted:
            return Run([RankLog(0)], was_interrupted=True)
        job = replace(job, line=self._command or job.line)
        with self.sandbox.run(partial(self._run_inside, job), is_first=is_first) as outcome:
            run, view = outcome.result, outcome.view
            if isinstance(run, Run):
                run.refusals = outcome.refusals
                if is_first:
                    self._look_at_files(run, view)
                return run
        self._command = run
        return self.run(job)

    def run_in_turn(self, plan: Callable[[Callable[[Job], Run]], T]) -> T:
        """`plan` gets a way to run the script several times on the same files. It runs in another process."""

        def follow(view: View) -> T:
            return plan(partial(self._run_next, view))

        with self.sandbox.run(follow, is_first=False) as outcome:
            return outcome.result

    def _run_next(self, view: View, job: Job) -> Run:
        self.say(job.purpose.value)
        variables, folder, path = dict(os.environ), os.getcwd(), list(sys.path)
        try:
            run = self._run_inside(replace(job, line=self._command or job.line), view)
        finally:
            os.environ.clear()
            os.environ.update(variables)
            os.chdir(folder)
            sys.path[:] = path
        return run if isinstance(run, Run) else Run([RankLog(0)], failure=_STARTS_DIFFERENTLY)

    def _look_at_files(self, run: Run, view: View) -> None:
        variables = {name: view.untranslate(text) for name, text in run.variables.items()}
        caches, changes = cache_folders(variables or os.environ, Path.cwd()), list(view.changes())
        self.written = Written.among(changes, caches)
        run.files = read_back((*self.written.new, *self.written.overwritten))
        if self.kept_files is not None:
            self.written.copy_to(self.kept_files)
        if not run.was_interrupted:
            keep_downloads(changes, caches)

    def _run_inside(self, job: Job, view: View) -> Run | Command:
        """A `Command` is the one to run instead, now that more is known about it."""
        lines.start_in(os.getcwd())
        ensure_startup_hook(job.scratch)
        if isinstance(job.line, Launch):
            return self._run_ranks(job, job.line, view)
        devices = min(job.room.per_node or FEWEST_RANKS, job.room.most)
        os.environ[DEVICE_COUNT_VARIABLE] = str(min(devices, DEVICE_COUNT))
        command = replace(job.line, words=tuple(map(view.translate, job.line.words)))
        answer = ask_command(
            command, job.device, devices, job.timeout, job.scratch, lambda: self.is_interrupted
        )
        if (notice := answer.notice) is None or answer.failure:
            logs = [RankLog(0, output=view.untranslate(answer.output))]
            return Run(logs, failure=answer.failure, was_interrupted=self.is_interrupted)
        if notice.is_own_launcher:
            if job.line.own_launcher is not None:
                return Run([RankLog(0)], failure=_STARTS_DIFFERENTLY)
            program = hand_over.program_of(notice.words)
            return replace(job.line, own_launcher=(program, notice.nodes, notice.per_node))
        variables = dict.fromkeys(os.environ) | notice.variables
        words, is_virtual = tuple(notice.words), notice.has_virtual_local_rank
        launch = Launch(words, notice.nodes, notice.per_node, variables, notice.folder, is_virtual)
        return self._run_ranks(job, launch, view)

    def _run_ranks(self, job: Job, launch: Launch, view: View) -> Run:
        words = (*launch.words, *(job.leg.words if job.leg else ()))
        launch = replace(launch, words=tuple(map(view.translate, words)))
        _adopt_surroundings(launch, view)
        sizes = fit(launch, os.environ, job.room)
        os.environ.update(sizes.variables)
        job = replace(job, line=launch, world_size=sizes.ranks)
        if sizes.account and job.purpose is Purpose.FIRST:
            self.say(f"scaled down: {sizes.account}")
        supervisor, limit = Supervisor(), StepLimit(job)
        with listen(LOOPBACK) as listener:
            for rank in range(sizes.ranks):
                supervisor.fork(rank, partial(serve, job, sizes, rank, limit, listener))
        run = ScriptWatch(job, supervisor, self.say).until_over(self.interruption)
        supervisor.kill_all()
        for log in run.logs:
            log.output = view.untranslate(log.output)
        run.scaling, run.variables = sizes.account, dict(os.environ)
        return run


def _adopt_surroundings(launch: Launch, view: View) -> None:
    """The environment, folder and import path that the launcher would have given its ranks."""
    own_path = os.getenv("PYTHONPATH")
    given = {name: text for name, text in ({**os.environ} | launch.variables).items() if text is not None}
    os.environ.clear()
    os.environ.update(view.translate_variables(given))
    variables = rank_environment(LOOPBACK) | {name: given[name] for name in _FROM_LAUNCHER if name in given}
    os.environ.clear()
    os.environ.update({name: text for name, text in variables.items() if name not in _NOT_FOR_RANKS})
    os.chdir(view.translate(launch.folder))
    if (path := os.getenv("PYTHONPATH")) and path != own_path:
        sys.path[:0] = map(os.path.abspath, path.split(os.pathsep))
