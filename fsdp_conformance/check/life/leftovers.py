"""The rule `exports`, for what a run leaves on disk: files that are broken, gone, or from other writers."""

import os
from collections.abc import Iterable, Iterator

from fsdp_conformance.check.journal import Exported, LibraryCheckpoint, Moment, SavedTensor, Score
from fsdp_conformance.check.records import Blame, Finding, Run
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.sandbox.view import is_within


def unseen_exports(run: Run) -> Iterator[Exported]:
    """Files with weights that no writer in the ranks was seen to get, as after a conversion."""
    seen = run.entries(Exported)
    clocks = [each.clock for each in run.logs[0].entries(Moment)]
    for file in (each for each in run.files if each.tensors):
        if not _was_given(file.tensors, seen):
            step = 1 + sum(clock <= file.changed for clock in clocks)
            edited = frozenset(name for each in seen if each.step == step for name in each.edited)
            yield Exported(
                step, file.path, "", file.tensors, file.keys, frozenset(), edited, False, False, ""
            )


def _was_given(tensors: Iterable[SavedTensor], seen: list[Exported]) -> bool:
    """A copy of a whole tensor is nothing new. One that was put together from shards is."""
    whole = {(each.key, each.shape, each.samples.tobytes()) for export in seen for each in export.tensors}
    return all((each.key, each.shape, each.samples.tobytes()) in whole for each in tensors)


def check_leftovers(run: Run) -> Iterator[Finding]:
    if run.is_unfinished:  # it may have been stopped in the middle of a save
        return
    exports = [each for each in run.entries(Exported) if each.path and each.tensors]
    for file in (each for each in run.files if each.flaw):
        line = next((each.line for each in reversed(exports) if run.final_path(each) == file.path), "")
        remedy = "Write each file from one rank, and let all writing end before it is moved or the job ends."
        yield _finding(run, f"{os.path.basename(file.path)} {file.flaw}.", remedy, line)
    # Whoever keeps the best may well drop the newest.
    if not run.entries(Score) and not run.entries(LibraryCheckpoint):
        yield from _newest_removed(run, exports)


def _newest_removed(run: Run, exports: list[Exported]) -> Iterator[Finding]:
    def is_left(export: Exported) -> bool:
        return any(is_within(each.path, run.final_path(export)) for each in run.files)

    for line in dict.fromkeys(each.line for each in exports):
        own = [each for each in exports if each.line == line]
        newest = max(each.step for each in own)
        left = [each.step for each in own if is_left(each)]
        if left and max(left) < newest:
            what = f"The save of step {newest - 1} is removed, while that of step {max(left) - 1} is kept."
            yield _finding(run, what, "Sort checkpoints by their number, not by their name as text.", line)


def _finding(run: Run, what: str, remedy: str, line: str) -> Finding:
    return Finding(Rule.EXPORTS, Blame.SCRIPT, what, remedy, run.step_count, (0,), line)
