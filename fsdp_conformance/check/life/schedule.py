"""A learning-rate schedule drives the optimizer that steps, and is as long as the run."""

from collections.abc import Iterator
from itertools import takewhile
from statistics import median

from fsdp_conformance.check.journal import Moment, Schedule
from fsdp_conformance.check.records import Blame, Evidence, Finding, Run
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.report.text import count

_FEWEST_STEPS = 4
#: A decay may reach zero a little early.
_IDLE_SHARE = 0.25
_COUNT_STEPS = (
    "Plan the schedule for the number of optimizer steps, after the data is split over ranks and "
    "microbatches, and step it once with each."
)


def check_schedule(run: Run) -> Iterator[Finding]:
    """Only a run that has ended by itself shows how long it is."""
    log = run.logs[0]
    rates = [each.learning_rate for each in log.stepped if not each.optimizer]
    if run.is_unfinished or len(rates) < _FEWEST_STEPS:
        return
    schedules = [each for each in log.entries(Schedule) if each.decay_end]
    is_constant = len({(each.optimizer, each.learning_rate) for each in log.stepped}) == len(
        {each.optimizer for each in log.stepped}
    )
    for each in schedules:
        if is_constant and (not each.steps_taken or (not each.drives and each.steps_taken > 1)):
            why = "is given an optimizer that never steps" if each.steps_taken else "is never stepped"
            what = f"The scheduler {why}, so the learning rate is {rates[0]:.4g} in all {len(rates)} steps."
            remedy = "Build it on the optimizer that trains the sharded model, and step it after that."
            yield _finding(run, Rule.TRAINED, what, remedy, each.line)
            return
        if each.drives and each.steps_taken and (what := _misplanned(run, each, rates)):
            yield _finding(run, Rule.WORLD_SIZE, what, _COUNT_STEPS, each.line)
            return
    idle = len(list(takewhile(lambda rate: rate <= 0, reversed(rates))))
    if len(rates) > idle > max(2, _IDLE_SHARE * len(rates)) and not any(e.optimizer for e in log.stepped):
        what = f"The schedule runs out: the last {idle} of {len(rates)} steps have no learning rate."
        yield _finding(run, Rule.TRAINED, what, _COUNT_STEPS, schedules[0].line if schedules else "")


def _finding(run: Run, rule: Rule, what: str, remedy: str, line: str) -> Finding:
    return Finding(rule, Blame.SCRIPT, what, remedy, run.step_count, tuple(range(len(run.logs))), line)


def _misplanned(run: Run, schedule: Schedule, rates: list[float]) -> str:
    """Empty unless the planned and the actual length differ by just a factor of how the data is split."""
    moments, planned, taken = run.logs[0].entries(Moment), schedule.decay_end, schedule.steps_taken
    fetches = sum(bool(each.fetched) for each in moments)
    if planned > taken:
        # It may have stopped early on purpose.
        is_telling = not run.saw(Evidence.DEADLINE) and not run.saw(Evidence.EARLY_STOPPING)
    else:  # a decay may end early on purpose, and stay at its floor
        is_telling = rates[-1] <= 0 or run.saw(Evidence.HURRIED_SCHEDULE) or _rises_again(rates)
        is_telling |= planned == fetches
    epochs = sum(each.begins_epoch for each in moments)
    factors = {
        "the number of ranks": len(moments[0].group) if moments else 0,
        "the number of microbatches in a step": median([len(each.fed) for each in moments] or [0]),
        "the number of steps in an epoch": len(rates) / epochs if epochs > 1 else 0,
        "the number of steps for one batch of the loader": len(rates) / fetches if fetches else 0,
    }
    longer, shorter = max(planned, taken), min(planned, taken)
    causes = [name for name, by in factors.items() if by >= 2 and abs(longer - by * shorter) < by]
    if not (is_telling and causes) or longer - shorter < _FEWEST_STEPS - 1:
        return ""
    return (
        f"The learning rate's decay is planned for {count(planned, 'step')} of the scheduler, which makes "
        f"{taken}. That is a factor of {' or '.join(causes)}, so the schedule depends on the split."
    )


def _rises_again(rates: list[float]) -> bool:
    fallen = [step for step in range(1, len(rates)) if rates[step] < rates[step - 1]]
    return bool(fallen) and any(rates[step] > rates[step - 1] for step in range(fallen[0], len(rates)))
