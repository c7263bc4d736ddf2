"""A rule passes only if its subject happened. This says for which rules it did not, and why."""

from collections import Counter
from collections.abc import Iterator

from fsdp_conformance.check.records import Evidence, Run, Unchecked
from fsdp_conformance.check.rules import Rule


def missing_evidence(run: Run, device: str) -> Iterator[Unchecked]:
    steps = [step for log in run.logs for step in log.steps]
    devices = {each for log in run.logs for setup in log.setups for each in setup.devices}
    if not run.matched_collectives:
        yield Unchecked((Rule.COLLECTIVES,), "the ranks issued no collective that could be traced")
    if device not in devices:
        yield Unchecked(
            (Rule.RACES, Rule.MEMORY), f"the model trains on {', '.join(devices)}, not on {device}"
        )
    if device != "sim":
        yield Unchecked((Rule.RACES,), "only `--fsdp-device sim` can see races")
    elif not run.saw(Evidence.TRACED_DEVICE):
        yield Unchecked((Rule.RACES,), "no work on the device was traced")
    if not any(log.saves for log in run.logs):
        why = "the script saved no weights"
        yield Unchecked((Rule.SAVES,), f"{why} before it was cut short" if run.is_unfinished else why)
    if not run.saw(Evidence.CLEARED_GRADIENTS):
        yield Unchecked(
            (Rule.ZEROING,), "the run ended before the gradients of a step were due to be cleared"
        )
    if run.saw(Evidence.UNNUMBERED_EPOCH) and not run.saw(Evidence.LATER_EPOCH) and run.is_unfinished:
        yield Unchecked((Rule.BATCHES,), "`set_epoch` has not been called, and the first epoch did not end")
    holders = Counter(
        (step.optimizer, step.number, name, piece.place)
        for step in steps
        for name, piece in step.pieces.items()
    )
    absent = {
        Rule.START: ("no rank gave the engine weights of its own", any(step.origins for step in steps)),
        Rule.REPLICAS: (
            "no two ranks hold the same shard of a parameter",
            max(holders.values(), default=0) > 1,
        ),
        Rule.TIES: ("the model has no tied weights", run.saw(Evidence.TIE)),
        Rule.SCALING: ("the script uses no gradient scaler", run.saw(Evidence.SCALER)),
    }
    yield from (
        Unchecked((rule,), why, is_inapplicable=True) for rule, (why, seen) in absent.items() if not seen
    )


def clips_by_pytorchs_functions(run: Run) -> bool:
    """Their norms have been compared, even where they were too small to clip."""
    return run.saw(Evidence.GLOBAL_CLIPPING) or any(log.norms for log in run.logs)


def changes_gradients(run: Run) -> bool:
    pieces = (piece for log in run.logs for step in log.steps for piece in step.pieces.values())
    return any(piece.raw_gradient and piece.raw_gradient != piece.used_gradient for piece in pieces)
