"""The whole check: the script's own run, its invariants, the shadow run, and who is to blame for what."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fsdp_conformance.pace import Pace
from fsdp_conformance.script.interruption import Interruption
from fsdp_conformance.script.invariants import check_invariants, growth
from fsdp_conformance.script.launch import Run, run_script
from fsdp_conformance.script.records import Blame, Finding, Job, Unchecked
from fsdp_conformance.script.rules import COMPARED, Rule

_INTERRUPTED = "It was interrupted, and reports only what it had found by then."
REPORT_IT = (
    "The script does not do this without the engine. Try another version of the engine or other options, "
    "and report it to its authors."
)


@dataclass
class Examination:
    run: Run
    findings: dict[Rule, Finding] = field(default_factory=dict)
    unchecked: dict[Rule, str] = field(default_factory=dict)
    #: Why the script could not be checked.
    obstacle: str = ""
    compared_steps: int = 0
    margin: float | None = None
    was_interrupted: bool = False

    def add(self, *results: Finding | Unchecked) -> None:
        for result in results:
            if isinstance(result, Unchecked):
                self.unchecked |= {rule: result.why for rule in result.rules if rule not in self.unchecked}
            elif (first := self.findings.get(result.rule)) is None or result.step < first.step:
                self.findings[result.rule] = result
            elif (first.step, first.line) == (result.step, result.line):
                ranks = tuple(sorted({*first.ranks, *result.ranks}))
                self.findings[result.rule] = replace(first, ranks=ranks)


def examine(job: Job, say: Callable[[str], None], interruption: Interruption) -> Examination:
    run = run_script(job, _step_counter(job, say), interruption)
    result = Examination(run, obstacle=_obstacle(run), was_interrupted=run.was_interrupted)
    result.add(*run.findings)
    for log in run.logs:
        result.add(*log.findings, *log.unchecked)
    if any(log.steps for log in run.logs):
        result.add(*check_invariants(run.logs, job.waivers))
    result.findings = {rule: f for rule, f in result.findings.items() if not job.waivers.cover(rule)}
    if result.obstacle or run.findings:
        result.unchecked = dict.fromkeys(Rule, "the run did not get far enough")
    elif Rule.GRADIENTS in result.unchecked:
        result.obstacle = _without_shadow(job, result.unchecked[Rule.GRADIENTS])
    elif earlier := _finding_that_spoils_the_shadow(result):
        result.add(Unchecked(COMPARED, f"the finding on `{earlier}` comes first"))
    elif not all(map(job.waivers.cover, COMPARED)):
        say("running it again with whole parameters")
        again = replace(job, is_shadow=True)
        _add_shadow(result, job, run_script(again, _step_counter(again, say), interruption))
    _keep_causes_only(result)
    return result


def _step_counter(job: Job, say: Callable[[str], None]) -> Callable[[int], None]:
    """The first step has the script's start-up in it, so the pace is that of the later ones."""
    paces: list[Pace] = []

    def count(step: int) -> None:
        if not paces:
            paces.append(Pace(job.steps * (1 if job.is_shadow else 2) - 1, "steps"))
        left = f", {paces[0].left_after(step - 1)}" if step > 1 else ""
        if step <= job.steps:  # The shadow compares each optimizer's steps.
            say(f"step {step} of at most {job.steps}{left}")

    return count


def _obstacle(run: Run) -> str:
    if run.was_interrupted:
        return _INTERRUPTED
    if run.findings:
        return ""
    if run.failure:
        return run.failure
    if all(log.ended and not log.ended.has_sharded for log in run.logs):
        return (
            "The script never called `fully_shard` or `FullyShardedDataParallel`. If an option turns FSDP "
            "on, give it after the script's name."
        )
    if not any(log.steps for log in run.logs):
        return (
            "The script ended without a step of a `torch.optim.Optimizer`. Give it arguments with which it "
            "trains, and a folder from which it does not resume a finished run."
        )
    return ""


def _finding_that_spoils_the_shadow(result: Examination) -> Rule | None:
    pieces = [piece for log in result.run.logs for step in log.steps[:1] for piece in step.pieces.values()]
    if Rule.FINITE in result.findings and not all(piece.was_finite for piece in pieces):
        return Rule.FINITE
    if Rule.START in result.findings and Rule.REPLICAS in result.findings:
        return Rule.START
    steps = [step for log in result.run.logs for step in log.steps]
    left_out = {name for step in steps for name in step.with_gradient} - {n for s in steps for n in s.pieces}
    return Rule.TRAINED if Rule.TRAINED in result.findings and left_out else None


def _without_shadow(job: Job, why: str) -> str:
    if job.waivers.cover(Rule.GRADIENTS):
        return ""
    return f"Its gradients could not be compared: {why}. `--waive gradients` accepts the rest of the check."


def _add_shadow(result: Examination, job: Job, shadow: Run) -> None:
    for log in shadow.logs:
        result.add(*(each for each in log.findings if not job.waivers.cover(each.rule)), *log.unchecked)
    result.compared_steps = min(len(log.margins) for log in shadow.logs)
    result.margin = max((margin for log in shadow.logs for margin in log.margins), default=None)
    if shadow.was_interrupted:
        result.add(Unchecked(COMPARED, "the check was interrupted"))
        result.obstacle, result.was_interrupted = _INTERRUPTED, True
        return
    failure = shadow.failure or "".join(finding.what for finding in shadow.findings)
    if failure or not result.compared_steps:
        why = (
            f"with whole parameters the script failed. {failure}"
            if failure
            else "no step had equal weights and finite gradients"
        )
        result.add(Unchecked(COMPARED, why.rstrip(".")))
    if Rule.GRADIENTS in result.unchecked:
        result.obstacle = _without_shadow(job, result.unchecked[Rule.GRADIENTS])
    leak = result.findings.get(Rule.MEMORY)
    is_complete = all(
        len(log.memory) == sum(step.optimizer == 0 for step in own.steps)
        for log, own in zip(shadow.logs, result.run.logs, strict=True)
    )
    if leak and is_complete and not any(growth(log.memory) for log in shadow.logs):
        result.findings[Rule.MEMORY] = replace(leak, blame=Blame.ENGINE, remedy=REPORT_IT)


def _keep_causes_only(result: Examination) -> None:
    """One fault is one finding."""
    consequences = {
        Rule.GRADIENTS: (Rule.REPLICAS, Rule.FINITE, Rule.CLIPPING, Rule.UPDATES),
        Rule.CLIPPING: (Rule.REPLICAS,),
        Rule.START: (Rule.REPLICAS,),
        Rule.UPDATES: (Rule.REPLICAS,),
        Rule.TRAINED: (Rule.ZEROING, Rule.REPLICAS),
    }
    for cause, effects in consequences.items():
        for effect in effects:
            if cause in result.findings and effect in result.findings:
                del result.findings[effect]
                result.unchecked[effect] = f"the finding on `{cause}` comes first"
