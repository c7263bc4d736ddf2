"""The whole check: the script's own run, its invariants, the shadow run, and who is to blame for what."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fsdp_conformance.script.invariants import check_invariants, growth
from fsdp_conformance.script.launch import Run, run_script
from fsdp_conformance.script.records import Blame, Finding, Job, Unchecked
from fsdp_conformance.script.rules import COMPARED, Rule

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

    def add(self, *results: Finding | Unchecked) -> None:
        for result in results:
            if isinstance(result, Unchecked):
                self.unchecked |= {rule: result.why for rule in result.rules if rule not in self.unchecked}
            elif (first := self.findings.get(result.rule)) is None or result.step < first.step:
                self.findings[result.rule] = result
            elif (first.step, first.line) == (result.step, result.line):
                ranks = tuple(sorted({*first.ranks, *result.ranks}))
                self.findings[result.rule] = replace(first, ranks=ranks)


def examine(job: Job, say: Callable[[str], None]) -> Examination:
    run = run_script(job, lambda step: say(f"step {step} of at most {job.steps}"))
    result = Examination(run, obstacle=_obstacle(run))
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
        _add_shadow(result, job, run_script(replace(job, is_shadow=True), lambda step: None))
    _keep_causes_only(result)
    return result


def _obstacle(run: Run) -> str:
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
