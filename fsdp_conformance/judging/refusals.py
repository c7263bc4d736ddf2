"""Whether the exception in a correct-or-refused case is a refusal."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import TypeVar

from fsdp_conformance.judging.attempt import Attempt, Raised
from fsdp_conformance.judging.verdict import judge
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.report.text import name_ranks
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.phases import Phase

Y = TypeVar("Y")


def judge_refusable(
    play: Callable[..., Generator[Y, None, Attempt]], blank: CaseResult
) -> Generator[Y, None, tuple[CaseResult, Attempt]]:
    """`play` makes one attempt, and takes the fields `trigger` and `reads_last` of a `Job`."""
    attempt = yield from play(trigger=True)
    if any(event.phase is Phase.READING for event in _by_implementation(attempt)):
        blank = replace(blank, seconds=attempt.seconds)
        attempt = yield from play(trigger=True, reads_last=True)
    judge(attempt, result := replace(blank))
    raised = _by_implementation(attempt)
    if not raised:
        return result, attempt
    if (failure := _disqualified(attempt, raised, result)) is not None:
        return failure, attempt
    judge((yield from play(trigger=False)), control := replace(result, difference=None))
    if control.verdict is not Verdict.PASS:
        message = f"no refusal, as it also fails without the trigger: {control.message}"
        return replace(control, message=message), attempt
    declared = all(event.declared for event in raised)
    # Someone has to decide whether an undeclared one was meant, and needs its traceback for that.
    ranks = [] if declared else result.ranks[:1]
    refused = replace(result, verdict=Verdict.REFUSED, declared=declared, ranks=ranks, silent=None)
    return replace(refused, seconds=control.seconds), attempt


def _by_implementation(attempt: Attempt) -> list[Raised]:
    return [event for event in attempt.events if isinstance(event, Raised) and event.by_implementation]


def _disqualified(attempt: Attempt, raised: list[Raised], result: CaseResult) -> CaseResult | None:
    others = [event for event in attempt.events if event not in raised]
    if harm := next((e for e in others if isinstance(e, Raised) and e.silent), None):
        message = f"no refusal, as the weights were wrong by then: {harm.summary}; after {raised[0].summary}"
        is_late = any(event.rank == harm.rank for event in raised)
        return replace(result, message=message, difference=harm.difference) if is_late else result
    refusers = sorted({event.rank for event in raised})
    if others:
        return result
    if refusers != attempt.ranks:
        # Expectation files know ranks that wait in a step for those that raised as a hang.
        hangs = attempt.deadlocked and raised[0].phase is Phase.STEP
        return replace(
            result,
            verdict=Verdict.TIMEOUT if hangs else result.verdict,
            message=f"only {name_ranks(refusers)} raised: {result.message}",
        )
    if attempt.hang:
        message = f"{attempt.hang}, after every rank had raised: {result.message}"
        return replace(result, verdict=Verdict.TIMEOUT, message=message)
    if any(event.phase is Phase.READING for event in raised):
        return replace(result, message=f"no refusal, as only reading the state raises: {result.message}")
    if any(event.is_slip and not event.declared for event in raised):
        return replace(result, message=f"no refusal, but an accidental exception: {result.message}")
    return None
