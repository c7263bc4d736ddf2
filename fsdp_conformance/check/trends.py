"""The rules on how a run develops. Where later steps could disprove a finding, it waits for them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from fsdp_conformance.check.invariants import name_some
from fsdp_conformance.check.journal import Discarded
from fsdp_conformance.check.records import Blame, Evidence, Finding, Memory, PieceStep, Run, Step, Unchecked
from fsdp_conformance.check.rules import Rule, Waivers
from fsdp_conformance.report.wording import describe_bytes

#: Less growth in a step than this is a few logged scalars.
_LEAK_BYTES = 8 * 1024
#: The first step also makes the optimizer's state, and three increases are needed.
_STEPS_FOR_LEAK = 5
_INCREASES = 3


def check_trends(run: Run, waivers: Waivers) -> Iterator[Finding | Unchecked]:
    return filter(None, (_trained(run, waivers), _discarded(run), _memory(run)))


def _trained(run: Run, waivers: Waivers) -> Finding | Unchecked | None:
    steps = [step for log in run.logs for step in log.steps]
    stepped: dict[str, list[PieceStep]] = defaultdict(list)
    for step in steps:
        for name, piece in step.pieces.items():
            stepped[name].append(piece)
    learning = dict.fromkeys(name for step in steps for name in step.with_gradient)
    if not learning:
        return Unchecked((Rule.TRAINED,), "no parameter got a gradient")
    names = [name for name in learning if not waivers.cover(Rule.TRAINED, name)]
    held = {name: stepped[name] for name in names if name in stepped}
    results = (
        _left_out(run, steps, [name for name in names if name not in stepped]),
        _cleared(run, steps, held),
        _rounded_away(run, steps, held),
    )
    found = [each for each in results if each is not None]
    return min(found, key=lambda each: isinstance(each, Unchecked), default=None)


def _mistake(run: Run, what: str, remedy: str, step: int, line: str) -> Finding:
    return Finding(Rule.TRAINED, Blame.SCRIPT, what, remedy, step, tuple(range(len(run.logs))), line)


def _left_out(run: Run, steps: list[Step], names: list[str]) -> Finding | Unchecked | None:
    if not names:
        return None
    if run.is_unfinished and set(names) <= {name for step in steps for name in step.awaiting_step}:
        return Unchecked((Rule.TRAINED,), f"the optimizer of {name_some(names)} had not stepped yet")
    stale = next((step for step in steps if step.is_stale), None)
    what = f"No optimizer that steps holds {name_some(names)}, which get gradients and never change."
    remedy = "Give them to an optimizer, or freeze them with `requires_grad_(False)`."
    if stale:
        what += " The optimizer was built before sharding, and holds the parameters that were replaced."
        remedy = "Build the optimizer after the model has been sharded."
    return _mistake(run, what, remedy, 1, (stale or steps[0]).made_at)


def _cleared(run: Run, steps: list[Step], held: dict[str, list[PieceStep]]) -> Finding | Unchecked | None:
    idle = {name for name, pieces in held.items() if not any(piece.has_gradient for piece in pieces)}
    if not (names := [name for name in held if name in idle and any(p.was_cleared for p in held[name])]):
        return None
    first = next(step for step in steps if names[0] in step.pieces)
    # Some recipes hold one layer still for a while, by clearing its gradient.
    if run.is_unfinished and any(name in held and name not in idle for name in first.pieces):
        return Unchecked(
            (Rule.TRAINED,), f"the gradients of {name_some(names)} were cleared in every step so far"
        )
    what = f"The gradients of {name_some(names)} are cleared before the optimizer steps."
    return _mistake(
        run,
        what,
        "Call `zero_grad()` after the step or before backward, and not between them.",
        1,
        first.line,
    )


def _discarded(run: Run) -> Finding | None:
    """A script that reads its gradients, as for SAM or a projection, may have had its use of them."""
    entries = run.logs[0].entries(Discarded)
    if len(entries) < max(_INCREASES, run.step_count - 1) or run.saw(Evidence.OWN_GRADIENT_CODE):
        return None
    what = "Gradients are cleared between the backwards of a step, so it uses only its last microbatch."
    remedy = "Call `zero_grad()` once for each step of the optimizer."
    return Finding(Rule.ZEROING, Blame.SCRIPT, what, remedy, entries[0].step, (0,), entries[0].line)


def _rounded_away(
    run: Run, steps: list[Step], held: dict[str, list[PieceStep]]
) -> Finding | Unchecked | None:
    def is_stuck(pieces: list[PieceStep]) -> bool:
        states = {(piece.place, digest) for piece in pieces for digest in (piece.before, piece.after)}
        is_still = len(states) == len({piece.place for piece in pieces}) and all(p.is_finite for p in pieces)
        return is_still and any(p.has_gradient and p.learning_rate and "16" in p.dtype for p in pieces)

    if not (names := [name for name, pieces in held.items() if is_stuck(pieces)]):
        return None
    last = next(step for step in reversed(steps) if names[0] in step.pieces)
    rates = [each.learning_rate for each in run.logs[-1].stepped if each.optimizer == last.optimizer]
    if (
        run.is_unfinished
        and len(rates) > 1
        and rates[-1] > max(rates[: len(rates) // 2])
        and rates[-1] >= max(rates)
    ):
        why = f"no step has changed {name_some(names)} yet, but the learning rate is still warming up"
        return Unchecked((Rule.TRAINED,), why)
    return _mistake(
        run,
        f"No step changed {name_some(names)}: they are kept in {held[names[0]][0].dtype}, which rounds their "
        "updates away.",
        "Keep the weights in float32, and ask for the lower precision in the mixed-precision policy.",
        last.number,
        last.line,
    )


def growth(series: Sequence[Memory]) -> int:
    """The least that memory grew in a step, if it did all through the run's second half and never fell."""
    if not series or series[-1].step < _STEPS_FOR_LEAK:
        return 0
    changes = [
        (b.step, (b.nbytes - a.nbytes) // (b.step - a.step), b.allocations - a.allocations)
        for a, b in pairwise(series[1:])
    ]
    late = changes[-max(_INCREASES, sum(2 * step > series[-1].step for step, _, _ in changes)) :]
    has_fallen = any(size <= -_LEAK_BYTES for _, size, _ in changes)
    grows = not has_fallen and all(size >= _LEAK_BYTES and more > 0 for _, size, more in late)
    return min(size for _, size, _ in late) if grows else 0


def _memory(run: Run) -> Finding | Unchecked | None:
    steps = {log.rank: [step for step in log.steps if step.optimizer == 0] for log in run.logs}
    series = {rank: [step.memory for step in own if step.memory] for rank, own in steps.items()}
    if not any(series.values()):
        return Unchecked((Rule.MEMORY,), "the device has no memory statistics")
    if (taken := max(map(len, series.values()))) < _STEPS_FOR_LEAK:
        return Unchecked((Rule.MEMORY,), f"it takes {_STEPS_FOR_LEAK} steps, and there were {taken}")
    if not (growing := [rank for rank, own in series.items() if growth(own)]):
        return None
    own = series[growing[0]]
    if own[-1].is_bounded or own[-1].may_shrink:
        why = f"memory was still growing with {own[-1].holder or 'a queue'}, which the script limits"
        return Unchecked((Rule.MEMORY,), why)
    holder = f" {own[-1].holder} grows with it." if own[-1].holder else ""
    return Finding(
        Rule.MEMORY,
        Blame.SCRIPT,
        f"Device memory grows by {describe_bytes(growth(own))} or more in every step, from "
        f"{describe_bytes(own[1].nbytes)} to {describe_bytes(own[-1].nbytes)}.{holder}",
        "Do not keep losses, outputs or their graphs from step to step: keep `loss.item()`, or "
        "`output.detach().cpu()`.",
        3,
        tuple(growing),
        own[-1].line or steps[growing[0]][-1].line,
    )
