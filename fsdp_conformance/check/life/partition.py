"""Ranks that split a data set between them take all of it in an epoch."""

from collections import defaultdict
from collections.abc import Iterator

from fsdp_conformance.check.journal import Epoch, Loaded
from fsdp_conformance.check.records import Blame, Finding, Run
from fsdp_conformance.check.rules import Rule

_ACCEPTED_SHARE = 0.1


def check_partition(run: Run) -> Iterator[Finding]:
    by_place: dict[tuple[str, int, int], list[Epoch]] = defaultdict(list)
    for each in run.entries(Epoch):
        # A run that has resumed skips a part of its first epoch.
        if each.number > 1 or not run.entries(Loaded):
            by_place[each.line, each.number, each.size].append(each)
    for (line, _, size), epochs in by_place.items():
        parts = {frozenset(each.indices) for each in epochs}
        has_replacement = any(len(set(each.indices)) < len(each.indices) - 1 for each in epochs)
        if len(epochs) < len(run.logs) or has_replacement:
            continue
        # Last batches that are not full may be dropped or filled up.
        slack = len(epochs) * -(-len(epochs[0].indices) // epochs[0].batches)
        taken, used = sum(map(len, parts)), len(frozenset[int]().union(*parts))
        is_split = all(each.is_distributed for each in epochs) or abs(taken - size) < slack
        if is_split and size - used >= max(slack, _ACCEPTED_SHARE * size) and len(parts) > 1:
            what = f"In an epoch, the ranks together take only {used} of the data set's {size} samples"
            if taken > used:
                what += f", and take {taken - used} more than once."
                remedy = "Shuffle with the same seed on every rank, and then give each rank its own part."
            else:
                what += "."
                remedy = (
                    "Split the data once, by the data-parallel rank. Accelerate and Lightning do it for you."
                )
            yield Finding(
                Rule.BATCHES, Blame.SCRIPT, what, remedy, epochs[0].step, tuple(range(len(epochs))), line
            )
            return
