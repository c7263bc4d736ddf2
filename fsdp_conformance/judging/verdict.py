"""Turns what was heard from the ranks into one verdict, with the root cause first."""

import math
import signal

from fsdp_conformance.judging.attempt import COULD_NOT_START, Attempt, Death, Raised, RankStatus
from fsdp_conformance.judging.diagnosis import describe_divergence, describe_unmade_group, is_stuck
from fsdp_conformance.report.results import CaseResult, RankReport
from fsdp_conformance.report.text import name_ranks
from fsdp_conformance.spec.verdicts import Verdict

#: How faulthandler's dumps begin.
_DUMP_MARKERS = ("Fatal Python error", "Current thread 0x", "Thread 0x")


def judge(attempt: Attempt, result: CaseResult) -> None:
    """Fill in `result` from one run of its case."""
    result.seconds = round(result.seconds + attempt.seconds, 4)
    cause, result.silent, result.where = root_cause(attempt), None, ""
    if isinstance(cause, Death):
        result.verdict, result.message = Verdict.CRASH, f"rank {cause.rank} {describe_death(cause.code)}"
    elif cause is not None:
        result.verdict, result.message, result.difference = cause.verdict, cause.summary, cause.difference
        result.silent, result.where = cause.silent, cause.where
    elif attempt.hang:
        result.verdict, result.message = Verdict.TIMEOUT, attempt.hang
        result.where = next((s.where for _, s in sorted(attempt.statuses.items()) if s.where), "")
    else:
        result.verdict = Verdict.PASS
    if result.verdict is Verdict.TIMEOUT:
        result.message += _whereabouts(attempt)
    if attempt.never_started and result.verdict in (Verdict.TIMEOUT, Verdict.CRASH):
        result.verdict, result.message = Verdict.ERROR, f"{COULD_NOT_START}: {result.message}"
    _add_notes(attempt, result)
    if isinstance(cause, Raised) and cause.verdict is Verdict.UNSUPPORTED:
        result.features = list(cause.missing_features)
    reports = [_rank_report(attempt, rank, result.verdict.is_failure) for rank in attempt.ranks]
    if cause is not None and result.verdict in (Verdict.FAIL, Verdict.CRASH, Verdict.ERROR):
        for report in reports:
            if report.rank != cause.rank and _only_waited(attempt, report.rank):
                report.traceback = _describe_wait(cause.rank, attempt.statuses.get(report.rank))
    reports.sort(key=lambda report: cause is None or report.rank != cause.rank)
    result.ranks = [r for r in reports if result.verdict.is_failure or r.output or r.warnings]


def root_cause(attempt: Attempt) -> Raised | Death | None:
    raised = {event.rank for event in attempt.events if isinstance(event, Raised)}

    def remoteness(event: Raised | Death) -> int:
        if isinstance(event, Death):
            # Before another rank's exception, so that the verdict does not depend on which was heard first.
            return 0 if event.rank in raised else -1
        return 2 if not event.verdict.is_failure else int(event.by_transport)

    cause = min(attempt.events, key=remoteness, default=None)
    if isinstance(cause, Raised) and remoteness(cause) == 0:
        # Ranks often fail at once with different errors, and which is heard first changes from run to run.
        own = [event for event in attempt.events if isinstance(event, Raised) and remoteness(event) == 0]
        cause = min(own, key=lambda event: (_collectives_issued(attempt, event.rank), event.rank))
    if isinstance(cause, Raised) and not cause.verdict.is_failure and attempt.hang:
        # A skip explains why the ranks that did not skip wait in vain, and no other hang.
        left_behind = set(attempt.unfinished) - {event.rank for event in attempt.events}
        return cause if attempt.deadlocked and left_behind else None
    return cause


def _collectives_issued(attempt: Attempt, rank: int) -> float:
    status = attempt.statuses.get(rank)
    return sum(status.counts.values()) if status and status.finished else math.inf


def _only_waited(attempt: Attempt, rank: int) -> bool:
    if events := [event for event in attempt.events if event.rank == rank]:
        return all(isinstance(event, Raised) and event.by_transport for event in events)
    status = attempt.statuses.get(rank)
    return status is not None and not status.finished and is_stuck(status, attempt.statuses)


def _describe_wait(culprit: int, status: RankStatus | None) -> str:
    last = f", after issuing {status.recent[-1]}" if status and status.recent else ""
    return f"It waited for rank {culprit}{last}."


def describe_death(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _whereabouts(attempt: Attempt) -> str:
    accounts = [describe_unmade_group(attempt.statuses), describe_divergence(attempt.statuses)]
    if any(accounts):
        return "".join(f"; {account}" for account in accounts if account)
    return f"; still running: {name_ranks(attempt.unfinished)}" if attempt.unfinished else ""


def _add_notes(attempt: Attempt, result: CaseResult) -> None:
    notes = [status.notes for _, status in sorted(attempt.statuses.items())]
    result.features = sorted(attempt.features.union(result.features))
    result.margin = max((note.margin for note in notes if note.margin is not None), default=None)
    charts = [note.chart for note in notes if note.chart is not None]
    result.chart = max(charts, key=lambda chart: max(chart.values, default=0) - chart.bound, default=None)


def _rank_report(attempt: Attempt, rank: int, failed: bool) -> RankReport:
    events = [event for event in attempt.events if event.rank == rank]
    raised = [event for event in events if isinstance(event, Raised)]
    status = attempt.statuses.get(rank)
    output, dump = _split_dump(attempt.outputs[rank])
    several = len(raised) > 1
    story = "\n".join(f"{e.summary}\n{e.traceback}" if several else e.traceback for e in raised)
    if any(isinstance(event, Death) for event in events):
        state, story = "died", story + dump
    elif rank in attempt.unfinished:
        state, story = (
            "hung" if attempt.hang else "stopped",
            story + (dump or (status.stack if status else "")),
        )
    elif raised:
        state = "raised" if any(event.verdict.is_failure for event in raised) else "skipped"
    else:
        state = "passed"
    warnings = [str(warning) for warning in status.notes.warnings] if status else []
    collectives = [str(collective) for collective in status.recent] if status and failed else []
    return RankReport(
        rank, state, story, output if dump and dump in story else attempt.outputs[rank], warnings, collectives
    )


def _split_dump(output: str) -> tuple[str, str]:
    starts = [position for marker in _DUMP_MARKERS if (position := output.find(marker)) >= 0]
    if not starts:
        return output, ""
    return output[: min(starts)], output[min(starts) :].partition("\nExtension modules:")[0]
