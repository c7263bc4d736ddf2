"""The rule `resume`: stops the script after its own checkpoints, and starts it again on what it left."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fsdp_conformance.check.journal import (
    Exported,
    Leg,
    LibraryCheckpoint,
    Loaded,
    Moment,
    Preempted,
    ResumeFlag,
    ToldToResume,
)
from fsdp_conformance.check.launch.sizes import Room
from fsdp_conformance.check.life.continuation import Continuation
from fsdp_conformance.check.life.leftovers import check_leftovers
from fsdp_conformance.check.life.restart import Restart, step_resumed_at
from fsdp_conformance.check.records import Evidence, Finding, Job, Note, Purpose, Run, Unchecked
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.check.runner import ScriptRunner

Result = Finding | Unchecked | Note
_ADVICE = "If it resumes by an option, give that, as in --resume-with='--load {checkpoint}'"
#: A resumed run is followed for this many steps, and further if it is soon at its end.
_FOLLOWED_STEPS = 8
#: Of `--seconds`: how far into the run a better checkpoint is sought, and how long the last leg may take.
_SHARE_OF_TIME = 0.25
_WRONG_PATH = re.compile(r"FileNotFound|IsADirectory|NotADirectory|No such file|Assertion|SystemExit")


@dataclass(frozen=True)
class _Trial:
    #: The steps before which the script is stopped, one after the other.
    stops: tuple[int, ...]
    ranks: int = 0
    cuts_save: bool = False


def check_resume(run: Run, job: Job, runner: ScriptRunner) -> Iterator[Result]:
    saves = _checkpoints(run)
    if not _may_resume(run, job):
        why = "the script has no code that loads a checkpoint"
        yield Unchecked((Rule.RESUME,), why, is_inapplicable=True)
        return
    if not saves:
        yield Unchecked((Rule.RESUME,), "the script saved no checkpoint that another step followed")
        return
    stops, wishes = _stops(run, saves, job.seconds), job.resuming
    trials = [_Trial(stops)]
    if wishes.ranks > job.room.most:
        yield Unchecked((Rule.RESUME,), f"--resume-ranks {wishes.ranks} needs as many devices")
    elif wishes.ranks:
        trials.append(_Trial(stops[:1], ranks=wishes.ranks))
    if wishes.cuts_save and len(saves) < 2:
        yield Unchecked((Rule.RESUME,), "--resume-cut-save needs two checkpoints that a step follows")
    elif wishes.cuts_save:
        trials.append(_Trial((saves[1],), cuts_save=True))
    for trial in trials:
        results = runner.run_in_turn(_Legs(run, job, saves, trial).run)
        yield from results
        if runner.is_interrupted or not all(isinstance(each, Note) for each in results):
            return


def _checkpoints(run: Run) -> list[int]:
    """The steps before which it saved, with the optimizer's state if it ever does."""
    made = range(2, min(len(log.entries(Moment)) for log in run.logs) + 1)
    exports = [each for each in run.entries(Exported) if not each.is_in_background or not each.is_distributed]
    kinds = (
        {each.step for each in run.entries(LibraryCheckpoint)},
        {each.step for each in exports if each.has_optimizer_state},
        {each.step for log in run.logs for each in log.saves},
    )
    return next((found for steps in kinds if (found := sorted(filter(made.__contains__, steps)))), [])


def _may_resume(run: Run, job: Job) -> bool:
    if job.resuming.words or [*run.entries(ResumeFlag), *run.entries(LibraryCheckpoint)]:
        return True
    marks = [each for log in run.logs for each in log.landmarks]
    # A library that saves, such as torchtitan, may also look for its checkpoints by itself.
    saved_at = {each.line for log in run.logs for each in log.saves}
    is_library = bool(saved_at - {each.line for each in marks})
    # A script that has not saved yet may leave both to a library.
    is_library |= run.is_unfinished and not saved_at and not any("save" in each.source for each in marks)
    return is_library or any("load" in each.source for each in marks)


def _stops(run: Run, saves: list[int], seconds: float) -> tuple[int, ...]:
    """The middle of a later epoch loses the most. A second stop tries what a resumed run has saved."""
    moments = run.logs[0].entries(Moment)
    starts = {each.step for each in moments[1:] if each.begins_epoch}
    soon = [
        step for step in saves if moments[step - 1].clock - moments[0].clock <= _SHARE_OF_TIME * seconds
    ] or saves[:1]
    later = [step for step in soon if step not in starts and step > min(starts, default=step)]
    first = (later or [step for step in soon if step > 2] or soon)[0]
    after = [step for step in soon if step > first + 1]
    before = [step for step in soon if 2 < step < first - 1]
    misplaced = _sorted_too_early(run)
    if others := [s for s in after if s in misplaced] or [s for s in after if s in starts] or after:
        return first, others[0]
    return (*before[-1:], first)


def _sorted_too_early(run: Run) -> set[int]:
    """The steps whose checkpoint comes before an older one as text, as "step_10" does before "step_5"."""
    exports = [(each.step, each.line, run.final_path(each)) for each in run.logs[0].entries(Exported)]
    last: dict[str, tuple[int, str]] = {}
    found = set()
    for step, line, path in exports:
        earlier, its_path = last.get(line, (step, path))
        found |= {step} if earlier < step and path < its_path and len(path) > len(its_path) else set()
        last[line] = step, path
    return found


class _Legs:
    """Runs inside the sandbox, so it sees the files that each leg has left."""

    def __init__(self, straight: Run, job: Job, saves: list[int], trial: _Trial) -> None:
        self._straight, self._saves, self._trial = straight, saves, trial
        self._seconds = job.seconds
        # Each leg is stopped by its number of steps.
        self._job = replace(job, steps=0, goes_on=True, seconds=float("inf"), files_matter=False)

    def run(self, start: Callable[[Job], Run]) -> list[Result]:
        trial = self._trial
        leg = Leg(trial.stops[0], trial.cuts_save, saves=frozenset(self._saves))
        first = before = start(replace(self._job, purpose=Purpose.PREEMPTED, leg=leg))
        if first.failure or first.findings or not first.was_cut_short:
            why = f"run again, the script did not get to step {trial.stops[0]}. {first.failure}"
            return [Unchecked((Rule.RESUME,), why.rstrip(". "))]
        if trial.cuts_save and not first.entries(Preempted):
            return [Unchecked((Rule.RESUME,), "the script saves in a way that `check` cannot cut short")]
        results: list[Result] = []
        began = first.entries(Moment)[0].clock  # older files are caches, or the user's
        offset, how = 0, " after a save that was cut short" * trial.cuts_save
        how += f" on {trial.ranks} ranks" * bool(trial.ranks)
        for stop, next_stop in zip(trial.stops, (*trial.stops[1:], 0), strict=True):
            resumed, was_guessed = self._resume(
                start, before, stop, offset, next_stop or self._end(stop), began
            )
            loads = [each for each in resumed.entries(Loaded) if each.changed >= began]
            at = step_resumed_at(before, resumed, was_resumed=bool(offset))
            restart = Restart(before, resumed, at or stop - offset, offset, loads, how)
            if problem := self._problem(restart, has_state=bool(at), was_guessed=was_guessed):
                return [*results, problem]
            if lost := restart.lost_state() or self._passed_over(restart, stop):
                return [*results, lost]
            continuation = Continuation(restart, self._straight, first)
            results += continuation.compare(with_same_ranks=not trial.ranks)
            is_in_step = restart.step == stop and continuation.has_same_data and resumed.was_cut_short
            is_own_way = not resumed.entries(ToldToResume)
            if not (is_in_step and is_own_way) or not all(isinstance(each, Note) for each in results):
                break
            before, offset, how = resumed, stop - 1, " for the second time"
        told = [f"`check` resumed it by `{each.how}`." for each in resumed.entries(ToldToResume)[:1]]
        return [*results, *(Note(Rule.RESUME, each) for each in told)]

    def _passed_over(self, restart: Restart, stop: int) -> Finding | None:
        """It has gone back to an older checkpoint, though the same line has completed a newer one."""
        straight = self._straight
        if restart.step == stop or self._trial.cuts_save or self._words() or any(check_leftovers(straight)):
            return None
        exports = [each for each in straight.entries(Exported) if each.path and each.tensors]
        taken, newest = ({e.line for e in exports if e.step == step} for step in (restart.step, stop))
        is_pending = straight.saw(Evidence.BACKGROUND_SAVE) or any(each.is_in_background for each in exports)
        is_best = any("best" in os.path.basename(each.path).lower() for each in restart.loads)
        if is_pending or is_best or not taken or not taken <= newest:
            return None
        what = f"the run repeats the steps up to {stop - 1}, whose complete checkpoint it has passed over."
        remedy = "Sort checkpoints by their number, not as text, and keep any pointer to the newest current."
        return restart.finding(what, remedy)

    def _end(self, stop: int) -> int:
        """Past the straight run's end if that is near, since its last files and its length count too."""
        moments = self._straight.logs[0].entries(Moment)
        budget = moments[stop - 1].clock + _SHARE_OF_TIME * self._seconds
        if not self._straight.is_unfinished and moments[-1].clock <= budget and not self._trial.ranks:
            return len(moments) + 1
        starts = [each.step + 1 for each in moments[stop:] if each.begins_epoch and each.clock <= budget]
        return min(len(moments), max([stop + _FOLLOWED_STEPS, *starts[:1]]))

    def _resume(
        self, start: Callable[[Job], Run], before: Run, stop: int, offset: int, end: int, began: float
    ) -> tuple[Run, bool]:
        """The run, and whether `check` has guessed at the script's arguments."""
        job = replace(self._job, purpose=Purpose.RESUMED)
        if self._trial.ranks:
            job = replace(job, room=Room(job.room.most, 1, self._trial.ranks))
        # After a save that was cut short, a user would name the one before it.
        named = max(step for step in self._saves if step < stop) if self._trial.cuts_save else stop
        paths, saves = _paths(before, named - offset), frozenset(step - stop + 1 for step in self._saves)
        for path in paths:
            words = tuple(
                word.replace("{checkpoint}", path).replace("{step}", str(named - 1)) for word in self._words()
            )
            leg = Leg(end - stop + 1, checkpoint=path, words=words, saves=saves)
            resumed = start(replace(job, leg=leg))
            has_loaded = any(each.changed >= began for each in resumed.entries(Loaded))
            is_wrong = not has_loaded or (not resumed.step_count and _WRONG_PATH.search(resumed.failure))
            if not is_wrong or not any("{checkpoint}" in word for word in self._words()):
                break
        return resumed, bool(words) and not job.resuming.words

    def _words(self) -> tuple[str, ...]:
        flags = self._straight.logs[0].entries(ResumeFlag)
        if self._job.resuming.words or not flags:
            return self._job.resuming.words
        flag = min(flags, key=lambda each: each.kind is not None)
        values: dict[type | None, tuple[str, ...]]
        values = {None: (), int: ("{step}",), bool: ("1",), str: ("{checkpoint}",)}
        return (flag.option, *values[flag.kind])

    def _problem(self, restart: Restart, *, has_state: bool, was_guessed: bool) -> Result | None:
        resumed = restart.resumed
        for each in (e for run in (restart.before, resumed) for log in run.logs for e in log.unchecked):
            if Rule.RESUME in each.rules:
                return Unchecked((Rule.RESUME,), each.why)
        failure = resumed.failure or "".join(each.what for each in resumed.findings)
        is_misled = was_guessed and not resumed.step_count and _WRONG_PATH.search(failure)
        if resumed.was_interrupted:
            return Unchecked((Rule.RESUME,), "the check was interrupted")
        if failure and (restart.loads or self._trial.cuts_save) and not is_misled:
            remedy = "Load what the script saves, on every rank, and in the same wrappers."
            if self._trial.cuts_save:
                remedy = "Save under a temporary name and rename it, and resume only from a complete one."
            return restart.finding(f"the script cannot go on. {failure}", remedy)
        if failure:
            return Unchecked(
                (Rule.RESUME,), f"started again, the script failed. {failure.rstrip('.')}. {_ADVICE}"
            )
        if not resumed.entries(Moment):
            if restart.loads:
                what = "the script ends without a step, though the run that went straight on had more."
                return restart.finding(
                    what, "Restore the counts of steps and epochs, and the place in the data."
                )
            return Unchecked((Rule.RESUME,), f"started again, the script makes no step. {_ADVICE}")
        if not restart.loads and not has_state:
            if self._trial.cuts_save:
                remedy = (
                    "Keep the last complete checkpoint until the next one is complete, and fall back on it."
                )
                return restart.finding("the script starts afresh, though it had saved before.", remedy)
            return Unchecked((Rule.RESUME,), f"started again on its checkpoint, it begins afresh. {_ADVICE}")
        return None


def _paths(run: Run, step: int) -> list[str]:
    """What a script may want to be told of the checkpoint before `step`, the likeliest first."""
    if known := [each.path for each in run.entries(LibraryCheckpoint) if each.step == step]:
        return known[-1:]
    exports = [each for each in run.entries(Exported) if each.step == step and each.path and each.tensors]
    states = [each for each in exports if each.has_optimizer_state]
    found = [os.path.commonpath(list(map(run.final_path, each))) for each in (exports, states) if each]
    found += [os.path.dirname(each) for each in found[:1]]
    return list(dict.fromkeys(found)) or [""]
