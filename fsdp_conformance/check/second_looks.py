"""Short runs of the script that settle what its first run leaves open."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from fsdp_conformance.check.invariants import LOCAL_NORM, LOCAL_NORM_REMEDY, differ, unequal_starts
from fsdp_conformance.check.records import Blame, Finding, Job, PieceStep, Purpose, Run, Unchecked
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.check.runner import ScriptRunner

_UNREPEATABLE = "the script does not repeat itself"


def short_job(job: Job, purpose: Purpose, steps: int) -> Job:
    return replace(job, purpose=purpose, steps=steps, goes_on=False)


def starts_differ_by_chance(runner: ScriptRunner, job: Job, first: Run) -> bool:
    """Then each rank keeps its rows of a random model, and together they are one. A buffer has no rows."""
    if len({step.first_buffers for log in first.logs for step in log.steps[:1]}) > 1:
        return False
    again = runner.run(short_job(job, Purpose.SAME_SEED, 1))
    names = [
        {name for log in run.logs for step in log.steps for name in step.origins} for run in (first, again)
    ]
    has_stepped = all(log.steps for log in again.logs)
    return has_stepped and names[0] <= names[1] and not any(unequal_starts(again.logs, job.waivers))


def why_unrepeatable(first: Run, again: Run, finding: Finding) -> str:
    """Empty if two runs on the same engine agree bit for bit, as far as the finding rests on them."""
    ours, theirs = dict(_pieces(first, finding.step)), dict(_pieces(again, finding.step))
    for (step, rank, optimizer, name), piece in sorted(ours.items()):
        if (other := theirs.get((step, rank, optimizer, name))) is None:
            return f"{_UNREPEATABLE}: run again, it did not reach step {step}. {again.failure}"
        if piece.before != other.before:
            what, cause = "value", "It starts from other weights, or changes them at random"
        elif piece.raw_gradient != other.raw_gradient:
            what, cause = "gradient", "It does not feed the same batches, or draws unseeded random numbers"
        elif finding.rule is not Rule.GRADIENTS and piece.after != other.after:
            what, cause = "update", "Its step depends on the clock, or on unseeded random numbers"
        else:
            continue
        return f"{_UNREPEATABLE}: run again, {name} gets another {what} in step {step}. {cause}"
    return ""


def _pieces(run: Run, last_step: int) -> Iterator[tuple[tuple[int, int, int, str], PieceStep]]:
    """An optimizer that steps less often may not have got to `last_step` when a short run ends."""
    for log in run.logs:
        end = max((step.backwards for step in log.steps if step.number == last_step), default=0)
        for step in (step for step in log.steps if step.backwards <= end or not end):
            for name, piece in step.pieces.items():
                yield (step.number, log.rank, step.optimizer, name), piece


def steps_to_repeat(first: Run, last_step: int) -> int:
    return max(step for (step, _, _, _), _ in _pieces(first, last_step))


def force_clipping(runner: ScriptRunner, job: Job, first: Run) -> Finding | Unchecked | bool:
    """For the script's own clipping, which small gradients never set off. A bool says whether it clips."""
    step = first.logs[0].steps[0]
    again = runner.run(replace(short_job(job, Purpose.LARGE_GRADIENTS, 1), enlarged_backward=step.backwards))
    if not all(log.steps and log.steps[0].backwards == step.backwards for log in again.logs):
        return Unchecked(
            (Rule.CLIPPING,), "given large gradients, the script does not step, so it was not seen to clip"
        )
    factors: dict[str, dict[int, float]] = defaultdict(dict)
    for log in again.logs:
        for name, piece in log.steps[0].pieces.items():
            if piece.gradient_factor is not None and not job.waivers.cover(Rule.CLIPPING, name):
                factors[name][log.rank] = piece.gradient_factor
    for by_rank in factors.values():
        if differ(list(by_rank.values())):
            listed = ", ".join(f"rank {rank} by {factor:.4g}" for rank, factor in list(by_rank.items())[:4])
            what = (
                f"{LOCAL_NORM} Given large gradients, the ranks scale theirs by different factors: {listed}."
            )
            return Finding(Rule.CLIPPING, Blame.SCRIPT, what, LOCAL_NORM_REMEDY, 1, tuple(by_rank), step.line)
    return any(piece.raw_gradient != piece.used_gradient for piece in again.logs[0].steps[0].pieces.values())
