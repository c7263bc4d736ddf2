"""The whole check: the script's own run, its invariants, the further runs, and who is to blame for what."""

import re
from dataclasses import dataclass, field, replace

from fsdp_conformance.check import evidence, second_looks
from fsdp_conformance.check.invariants import UNMANAGED, check_invariants, unequal_starts
from fsdp_conformance.check.life.exports import check_exports
from fsdp_conformance.check.life.partition import check_partition
from fsdp_conformance.check.life.randomness import check_randomness
from fsdp_conformance.check.life.resume import check_resume
from fsdp_conformance.check.life.schedule import check_schedule
from fsdp_conformance.check.life.world_size import check_world_size
from fsdp_conformance.check.records import Blame, Evidence, Finding, Job, Note, Purpose, Run, Unchecked
from fsdp_conformance.check.rules import COMPARED, Rule
from fsdp_conformance.check.runner import ScriptRunner
from fsdp_conformance.check.trends import check_trends, growth

INTERRUPTED = "It was interrupted, and reports only what it had found by then."
_REPORT_IT = (
    "The script does not do this without the engine. Try another version of the engine or other options, "
    "and report it to its authors."
)
_UNSEEDED = (
    "The script sets no seed before it builds the model, so each rank keeps a shard of its own random draw. "
    "Together they are a valid model, but no run can be repeated."
)
_NETWORK_ERROR = re.compile(r"(?i)resolution|gaierror|unreachable|offline|ConnectError|ConnectionError")
#: One fault is one finding.
_CONSEQUENCES = {
    Rule.GRADIENTS: (Rule.REPLICAS, Rule.FINITE, Rule.CLIPPING, Rule.UPDATES),
    Rule.CLIPPING: (Rule.REPLICAS,),
    Rule.START: (Rule.REPLICAS, Rule.EXPORTS),
    Rule.UPDATES: (Rule.REPLICAS,),
    Rule.TRAINED: (Rule.ZEROING, Rule.REPLICAS),
    Rule.SAVES: (Rule.EXPORTS,),
    Rule.BATCHES: (Rule.RANDOMNESS,),
    Rule.REPLICAS: (Rule.EXPORTS,),
    Rule.FINITE: (Rule.EXPORTS,),
}
_OF_ITS_LIFE = (Rule.RESUME, Rule.EXPORTS, Rule.WORLD_SIZE, Rule.RANDOMNESS)
_GRAVE = (Rule.COLLECTIVES, Rule.FINITE, Rule.SAVES, Rule.REPLICAS)


@dataclass
class Examination:
    run: Run
    findings: dict[Rule, Finding] = field(default_factory=dict)
    unchecked: dict[Rule, Unchecked] = field(default_factory=dict)
    #: What is worth knowing, and no mistake.
    notes: list[Note] = field(default_factory=list)
    #: Why the script could not be checked, and the run whose output shows it.
    obstacle: str = ""
    failed_run: Run | None = None
    compared_steps: int = 0
    margin: float | None = None

    def add(self, *results: Finding | Unchecked | Note) -> None:
        for result in results:
            if isinstance(result, Note):
                self.notes += [] if result in self.notes else [result]
            elif isinstance(result, Unchecked):
                self.unchecked = dict.fromkeys(result.rules, result) | self.unchecked
            elif (first := self.findings.get(result.rule)) is None or result.step < first.step:
                self.findings[result.rule] = result
            elif (first.step, first.line) == (result.step, result.line):
                ranks = tuple(sorted({*first.ranks, *result.ranks}))
                self.findings[result.rule] = replace(first, ranks=ranks)


def examine(job: Job, runner: ScriptRunner) -> Examination:
    run = runner.run(job)
    result = Examination(run, obstacle=_obstacle(run), failed_run=run if run.failure else None)
    result.add(*run.findings)
    for log in run.logs:
        result.add(*log.findings, *log.unchecked)
    if any(log.steps for log in run.logs):
        result.add(*check_invariants(run.logs, job.waivers), *check_trends(run, job.waivers))
        result.add(*check_partition(run), *check_schedule(run))
    result.findings = {rule: f for rule, f in result.findings.items() if not job.waivers.cover(rule)}
    has_broken_off = bool(result.obstacle or run.findings)
    if run.was_interrupted or (has_broken_off and min(len(log.steps) for log in run.logs) < job.steps):
        result.unchecked = dict.fromkeys(Rule, Unchecked(tuple(Rule), "the run did not get far enough"))
    else:
        if has_broken_off:
            result.add(Unchecked((Rule.RUNS, Rule.COLLECTIVES), "the run broke off"))
        result.add(*evidence.missing_evidence(run, job.device))
        _look_again(result, job, runner)
    _keep_causes_only(result)
    return result


def _look_again(result: Examination, job: Job, runner: ScriptRunner) -> None:
    start = result.findings.get(Rule.START)
    is_unequal = start and any(
        each.what == start.what for each in unequal_starts(result.run.logs, job.waivers)
    )
    may_be_chance = is_unequal and Rule.REPLICAS not in result.findings
    if may_be_chance and second_looks.starts_differ_by_chance(runner, job, result.run):
        del result.findings[Rule.START]
        result.add(Note(Rule.START, _UNSEEDED))
    if earlier := _finding_that_spoils_the_shadow(result):
        result.add(Unchecked(COMPARED, f"the finding on `{earlier}` comes first"))
    else:
        if Rule.GRADIENTS not in result.unchecked and not all(map(job.waivers.cover, COMPARED)):
            _compare_with_shadow(result, job, runner)
        if Rule.GRADIENTS in result.unchecked and not job.waivers.cover(Rule.GRADIENTS):
            why = result.unchecked[Rule.GRADIENTS].why
            advice = "`--waive gradients` accepts the rest of the check."
            result.obstacle = result.obstacle or f"Its gradients could not be compared: {why}. {advice}"
    if not job.waivers.cover(Rule.CLIPPING) and Rule.CLIPPING not in result.findings:
        _find_clipping(result, job, runner)
    _follow_its_life(result, job, runner)
    if runner.is_interrupted:
        result.add(Unchecked((*COMPARED, *_OF_ITS_LIFE), "the check was interrupted"))
        result.obstacle = INTERRUPTED


def _follow_its_life(result: Examination, job: Job, runner: ScriptRunner) -> None:
    run = result.run
    # What these findings leave of a run is not worth running again.
    grave = next((rule for rule in _GRAVE if rule in result.findings), None)
    why_not_again = (
        f"the finding on `{grave}` comes first" if grave else "the run broke off" * bool(run.failure)
    )
    comparisons = {
        Rule.EXPORTS: lambda: check_exports(run, job.waivers),
        Rule.RANDOMNESS: lambda: check_randomness(run),
        Rule.WORLD_SIZE: lambda: check_world_size(run, job, None if why_not_again else runner),
        Rule.RESUME: lambda: (
            [Unchecked((Rule.RESUME,), why_not_again)] if why_not_again else check_resume(run, job, runner)
        ),
    }
    for rule, compare in comparisons.items():
        if not (job.waivers.cover(rule) or rule in result.unchecked or runner.is_interrupted):
            result.add(*compare())


def _obstacle(run: Run) -> str:
    if run.was_interrupted:
        return INTERRUPTED
    if run.findings:
        return ""
    if run.failure:
        scaled = (
            f" The launch was scaled down ({run.scaling}), so sizes in the script's own options must follow."
        )
        return run.failure + _refusals(run) + scaled * bool(run.scaling and not run.step_count)
    if all(log.ended and not log.ended.has_sharded for log in run.logs):
        return (
            "The script never called `fully_shard` or `FullyShardedDataParallel`. If an option turns FSDP "
            "on, give it after the script's name; for Accelerate, set `distributed_type: FSDP`."
        )
    if not any(log.steps for log in run.logs):
        return (
            "The script ended without a step of a `torch.optim.Optimizer`. Give it arguments with which it "
            "trains, and a folder from which it does not resume a finished run."
        )
    return ""


def _refusals(run: Run) -> str:
    """What the sandbox has to do with a failure."""
    changes = [deed for deed in run.refusals if deed.startswith("change")]
    # Libraries look up names all the time, and go on without an answer.
    connections = [deed for deed in run.refusals if deed not in changes and not deed.endswith("port 53")]
    if changes and "Read-only" in run.failure + run.logs[run.failed_rank].output:
        remedy = "Give that path as an argument, or make it relative."
        return f" It tried to {changes[-1]}, which is read-only in this check. {remedy}"
    if connections or (run.refusals and _NETWORK_ERROR.search(run.failure)):
        deed = connections[-1] if connections else "reach the network"
        remedy = "Fetch what it needs first, or give --allow-network."
        return f" It tried to {deed}, which `check` prevents. {remedy}"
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


def _compare_with_shadow(result: Examination, job: Job, runner: ScriptRunner) -> None:
    shadow = runner.run(second_looks.short_job(job, Purpose.SHADOW, job.steps))
    result.add(*(each for log in shadow.logs for each in log.unchecked))
    result.compared_steps = min(len(log.margins) for log in shadow.logs)
    result.margin = max((margin for log in shadow.logs for margin in log.margins), default=None)
    found = [each for log in shadow.logs for each in log.findings if not job.waivers.cover(each.rule)]
    result.add(*(each for each in found if each.rule not in COMPARED))
    _blame_if_repeatable(result, job, runner, [each for each in found if each.rule in COMPARED])
    if failure := shadow.failure or "".join(finding.what for finding in shadow.findings):
        result.failed_run = result.failed_run or (None if Rule.GRADIENTS in result.unchecked else shadow)
        why = f"the run on `check`'s own stand-in for FSDP failed, where the script's own did not. {failure}"
        result.add(Unchecked(COMPARED, (why + _refusals(shadow)).rstrip(".")))
    elif not result.compared_steps:
        result.add(
            Unchecked(COMPARED, "no step had equal weights, equal random numbers and finite gradients")
        )
    leak = result.findings.get(Rule.MEMORY)
    own = [[step.memory for step in log.steps if step.memory] for log in result.run.logs]
    leaks_early = any(
        growth(series[: len(log.memory)]) for series, log in zip(own, shadow.logs, strict=False)
    )
    if leak and leaks_early and not any(growth(log.memory) for log in shadow.logs):
        result.findings[Rule.MEMORY] = replace(leak, blame=Blame.ENGINE, remedy=_REPORT_IT)


def _blame_if_repeatable(
    result: Examination, job: Job, runner: ScriptRunner, differences: list[Finding]
) -> None:
    """A script that differs from itself also differs from its shadow."""
    firsts = {each.rule: each for each in sorted(differences, key=lambda each: -each.step)}
    # What the ranks of one run have shown needs no second witness.
    if open_ones := [each for each in firsts.values() if each.rule not in result.findings]:
        steps = max(second_looks.steps_to_repeat(result.run, each.step) for each in open_ones)
        again = runner.run(second_looks.short_job(job, Purpose.REPEAT, steps))
        for finding in open_ones:
            if why := second_looks.why_unrepeatable(result.run, again, finding):
                spoilt = COMPARED[COMPARED.index(finding.rule) :]
                result.add(Unchecked(spoilt, why.rstrip(". ")))
                result.margin = None if finding.rule is Rule.GRADIENTS else result.margin
            else:
                result.add(*(each for each in differences if each.rule is finding.rule))


def _find_clipping(result: Examination, job: Job, runner: ScriptRunner) -> None:
    if evidence.clips_by_pytorchs_functions(result.run) or Rule.GRADIENTS in result.findings:
        return
    clips = result.run.saw(Evidence.OWN_GRADIENT_CODE) and second_looks.force_clipping(
        runner, job, result.run
    )
    if not isinstance(clips, bool):
        result.add(clips)
    elif not evidence.changes_gradients(result.run):
        why = "no gradient was large enough to be clipped; given larger ones, the ranks clip alike"
        absent = Unchecked((Rule.CLIPPING,), "the script does not clip its gradients", is_inapplicable=True)
        result.add(Unchecked((Rule.CLIPPING,), why) if clips else absent)


def _keep_causes_only(result: Examination) -> None:
    drift = result.findings.get(Rule.REPLICAS)
    # Gradients that nothing averages have other norms on each rank, too.
    is_cause = drift is not None and UNMANAGED in drift.what and Rule.GRADIENTS not in result.findings
    for cause, effects in (*[(Rule.REPLICAS, (Rule.CLIPPING,))] * is_cause, *_CONSEQUENCES.items()):
        for effect in effects:
            if cause in result.findings and effect in result.findings:
                del result.findings[effect]
                result.unchecked[effect] = Unchecked((effect,), f"the finding on `{cause}` comes first")
