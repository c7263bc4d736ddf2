"""The rules that need no oracle: what the ranks of one run must have in common, and what not."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from fsdp_conformance.judging.diagnosis import name_ranks
from fsdp_conformance.report.text import abridge, count
from fsdp_conformance.report.wording import describe_bytes
from fsdp_conformance.script.records import Blame, Finding, Memory, PieceStep, RankLog, Unchecked
from fsdp_conformance.script.rules import Rule, Waivers

#: Less growth in a step than this is a few logged scalars.
_LEAK_BYTES = 8 * 1024
#: The first step also makes the optimizer's state, and three increases are needed.
_STEPS_FOR_LEAK = 5


def check_invariants(logs: list[RankLog], waivers: Waivers) -> Iterator[Finding | Unchecked]:
    yield from _own_devices(logs)
    yield from _finite(logs, waivers)
    yield from _same_start(logs, waivers)
    yield from _replicas(logs, waivers)
    yield from _batches(logs)
    yield from _epochs(logs)
    yield from _trained(logs, waivers)
    yield from _learning_rates(logs, waivers)
    yield from _saves(logs)
    yield from _memory(logs)


def name_some(names: Sequence[str]) -> str:
    return ", ".join(abridge(list(names), 3))


def _own_devices(logs: list[RankLog]) -> Iterator[Finding]:
    users = defaultdict(list)
    for log in logs:
        for device in log.steps[0].devices if log.steps else ():
            users[device].append(log.rank)
    for (_, index), ranks in users.items():
        if len(ranks) > 1:
            what = f"{name_ranks(ranks).capitalize()} all train on device {index}, which NCCL refuses."
            remedy = 'Call `torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))` first.'
            yield Finding(Rule.COLLECTIVES, Blame.SCRIPT, what, remedy, 1, tuple(ranks))


def _same_start(logs: list[RankLog], waivers: Waivers) -> Iterator[Finding]:
    by_place = defaultdict(list)
    for log in logs:
        for step in log.steps:
            for name, origin in step.origins.items():
                by_place[name, origin.group].append(origin)
    unequal = {
        name: origins[0]
        for (name, _), origins in by_place.items()
        if len({origin.digest for origin in origins}) > 1
        and all(origin.is_kept for origin in origins)
        and not waivers.cover(Rule.START, name)
    }
    for origin in list(unequal.values())[:1]:
        yield Finding(
            Rule.START,
            Blame.SCRIPT,
            f"The ranks started from different weights: {name_some(list(unequal))} had other values on each "
            "when the model was sharded.",
            "Set the same seed on every rank before the model is built, and a seed for each rank only after "
            "that. Or load or broadcast one set of weights; FSDP1 has `sync_module_states=True`.",
            1,
            origin.group,
            origin.line,
        )


def _replicas(logs: list[RankLog], waivers: Waivers) -> Iterator[Finding]:
    holders: dict[tuple[int, str, str, str], dict[int, PieceStep]] = defaultdict(dict)
    for log in logs:
        for step in log.steps:
            for name, piece in step.pieces.items():
                if piece.is_finite and not waivers.cover(Rule.REPLICAS, name):
                    holders[step.number, step.line, name, piece.place][log.rank] = piece
    apart = [key for key, by_rank in holders.items() if len({p.after for p in by_rank.values()}) > 1]
    if not apart:
        return
    first = min(apart, key=lambda key: key[0])
    number, line, _, _ = first
    pieces = list(holders[first].values())
    names = name_some(list(dict.fromkeys(key[2] for key in apart if key[0] == number)))
    if not pieces[0].is_managed:
        why = "No sharded unit holds them, so nothing averages their gradients."
        remedy = "Shard the root module too, or average the gradients of these parameters yourself."
    elif len({piece.before for piece in pieces}) > 1:
        why = "They differed before the step."
        remedy = "Give all replicas the same weights: the same seed, or a broadcast, before training."
    else:
        why = "They were equal before the step."
        remedy = "Let the last backward before a step reduce the gradients, and give all ranks the same "
        remedy += "learning rate and clipping norm."
    ranks = tuple(holders[first])
    what = f"{name_ranks(list(ranks)).capitalize()} hold copies of {names} that differ. {why}"
    yield Finding(Rule.REPLICAS, Blame.SCRIPT, what, remedy, number, ranks, line)


def _batches(logs: list[RankLog]) -> Iterator[Finding | Unchecked]:
    fed = defaultdict(list)
    for log in logs:
        if batches := tuple(batch for step in log.steps for batch in step.batches if batch[1]):
            fed[batches].append(log.rank)
    if not fed:
        yield Unchecked((Rule.BATCHES,), "no sharded module's forward was called with a tensor")
    for batches, ranks in fed.items():
        group, _, line = batches[0]
        if len(same := [rank for rank in ranks if rank in group]) > 1:
            yield Finding(
                Rule.BATCHES,
                Blame.SCRIPT,
                f"{name_ranks(same).capitalize()} got the same batches, in all "
                f"{count(len(batches), 'training forward')}.",
                "Give each rank its own part of the data: a `DistributedSampler` with the rank's own number, "
                "or a seed for each rank where the data is drawn.",
                1,
                tuple(same),
                line,
            )
            return


def _epochs(logs: list[RankLog]) -> Iterator[Finding]:
    for log in logs:
        batches = [batch[1] for step in log.steps for batch in step.batches]
        again = next((step for step in log.steps if step.epoch_repeated_at), None)
        if again and 1 < len(set(batches)) < len(batches):
            yield Finding(
                Rule.BATCHES,
                Blame.SCRIPT,
                "Every epoch has the same batches in the same order, although the sampler shuffles.",
                "Call `sampler.set_epoch(epoch)` before each epoch.",
                again.number,
                (log.rank,),
                again.epoch_repeated_at,
            )


def _learning_rates(logs: list[RankLog], waivers: Waivers) -> Iterator[Finding]:
    rates: dict[tuple[int, str, str], dict[int, float]] = defaultdict(dict)
    for log in logs:
        for step in log.steps:
            for name, piece in step.pieces.items():
                rates[step.number, step.line, name][log.rank] = piece.learning_rate
    for (number, line, name), by_rank in sorted(rates.items()):
        if len(set(by_rank.values())) > 1 and not waivers.cover(Rule.UPDATES, name):
            listed = ", ".join(f"{rate:.4g} on rank {rank}" for rank, rate in by_rank.items())
            remedy = "Step the scheduler on every rank, and give it only values that all ranks agree on."
            what = f"The pieces of {name} are stepped with different learning rates: {listed}."
            yield Finding(Rule.UPDATES, Blame.SCRIPT, what, remedy, number, tuple(by_rank), line)
            return


def _saves(logs: list[RankLog]) -> Iterator[Finding]:
    by_line = defaultdict(list)
    for log in logs:
        for save in log.saves:
            by_line[save.line].append((log.rank, save))
    for line, saves in by_line.items():
        ranks = sorted({rank for rank, _ in saves})
        writers = {(rank, save.path) for rank, save in saves}
        if len(ranks) == 1 or len({path for _, path in writers}) < len(writers):
            how = "only one rank saves them" if len(ranks) == 1 else "the ranks overwrite each other's file"
            yield Finding(
                Rule.SAVES,
                Blame.SCRIPT,
                f"`torch.save` is given shards, and {how}. The other shards are lost.",
                "Gather first, with `get_state_dict` and `full_state_dict=True` on every rank. Or save the "
                "shards with `torch.distributed.checkpoint.save`.",
                saves[0][1].step,
                tuple(ranks),
                line,
            )


def _trained(logs: list[RankLog], waivers: Waivers) -> Iterator[Finding]:
    steps = [step for log in logs for step in log.steps]
    stepped = defaultdict(list)
    for step in steps:
        for name, piece in step.pieces.items():
            stepped[name].append(piece)
    learning = dict.fromkeys(name for step in steps for name in step.with_gradient)
    names = [name for name in learning if not waivers.cover(Rule.TRAINED, name)]
    ranks = tuple(log.rank for log in logs)
    if left_out := [name for name in names if name not in stepped]:
        stale = next((step for step in steps if step.is_stale), None)
        what = f"No optimizer that steps holds {name_some(left_out)}, which get gradients and never change."
        remedy = "Give them to an optimizer, or freeze them with `requires_grad_(False)`."
        if stale:
            what += " The optimizer was built before sharding, and holds the parameters that were replaced."
            remedy = "Build the optimizer after the model has been sharded."
        yield Finding(Rule.TRAINED, Blame.SCRIPT, what, remedy, 1, ranks, (stale or steps[0]).made_at)
    elif dropped := [name for name in names if not any(piece.has_gradient for piece in stepped[name])]:
        what = f"The gradients of {name_some(dropped)} are cleared before the optimizer steps."
        remedy = "Call `zero_grad()` after the step or before backward, and not between them."
        yield Finding(Rule.TRAINED, Blame.SCRIPT, what, remedy, 1, ranks, steps[0].line)
    elif stuck := [
        name
        for name in names
        if all(piece.before == piece.after and piece.is_finite for piece in stepped[name])
        and any(p.has_gradient and p.learning_rate and "16" in p.dtype for p in stepped[name])
    ]:
        yield Finding(
            Rule.TRAINED,
            Blame.SCRIPT,
            f"No step changed {name_some(stuck)}: they are kept in {stepped[stuck[0]][0].dtype}, which "
            "rounds their updates away.",
            "Keep the weights in float32, and ask for the lower precision in the mixed-precision policy.",
            steps[-1].number,
            ranks,
            steps[-1].line,
        )


def _finite(logs: list[RankLog], waivers: Waivers) -> Iterator[Finding]:
    steps = [(log.rank, step) for log in logs for step in log.steps]
    for rank, step in sorted(steps, key=lambda each: (each[1].number, not each[1].unset_buffers)):
        pieces = {name: p for name, p in step.pieces.items() if not waivers.cover(Rule.FINITE, name)}
        if not (broken := [name for name, piece in pieces.items() if not piece.is_finite]):
            continue
        what = f"The step left NaN or infinity in {name_some(broken)}."
        remedy = "Look for a loss over no tokens, a division by zero, or float16 without a gradient scaler."
        if unset := [name for name, piece in pieces.items() if not piece.was_finite] or step.unset_buffers:
            what = f"{name_some(unset)} held no values when training began, and the weights are not finite."
            remedy = "After `to_empty`, initialise or load every parameter and every buffer, also those "
            remedy += "that a checkpoint leaves out."
        line = step.emptied_at if unset and step.emptied_at else step.line
        yield Finding(Rule.FINITE, Blame.SCRIPT, what, remedy, step.number, (rank,), line)
        return


def growth(series: Sequence[Memory]) -> int:
    """The least that memory grew in a step, if it did in each after the second; else 0."""
    changes = [(b.nbytes - a.nbytes, b.allocations - a.allocations) for a, b in pairwise(series[1:])]
    grows = len(series) >= _STEPS_FOR_LEAK and all(size >= _LEAK_BYTES and more > 0 for size, more in changes)
    return min(size for size, _ in changes) if grows else 0


def _memory(logs: list[RankLog]) -> Iterator[Finding | Unchecked]:
    steps = {log.rank: [step for step in log.steps if step.optimizer == 0] for log in logs}
    series = {rank: [step.memory for step in own if step.memory] for rank, own in steps.items()}
    if not any(series.values()):
        yield Unchecked((Rule.MEMORY,), "the device keeps no figures of its memory")
    elif (taken := max(map(len, series.values()))) < _STEPS_FOR_LEAK:
        yield Unchecked((Rule.MEMORY,), f"it takes {_STEPS_FOR_LEAK} steps, and there were {taken}")
    elif growing := [rank for rank, own in series.items() if growth(own)]:
        own = series[growing[0]]
        holder = f" {own[-1].holder} grows with it." if own[-1].holder else ""
        yield Finding(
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
