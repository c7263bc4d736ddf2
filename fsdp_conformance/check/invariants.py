"""The rules that need no oracle: what the ranks of one run must have in common, and what not."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from fsdp_conformance.check.journal import Moment
from fsdp_conformance.check.records import Blame, ClippingNorm, Finding, PieceStep, RankLog, Saved, Unchecked
from fsdp_conformance.check.rules import Rule, Waivers
from fsdp_conformance.report.text import abridge, count, name_ranks

UNMANAGED = "No sharded unit holds them, so nothing averages their gradients."
LOCAL_NORM = "Gradients are clipped by each rank's local norm, not by the global one."
LOCAL_NORM_REMEDY = (
    "Under FSDP2, give the parameters themselves to `torch.nn.utils.clip_grad_norm_`, without "
    "`to_local()`. Under FSDP1, call `model.clip_grad_norm_`."
)


def check_invariants(logs: list[RankLog], waivers: Waivers) -> Iterator[Finding | Unchecked]:
    yield from _own_devices(logs)
    yield from _finite(logs, waivers)
    yield from unequal_starts(logs, waivers)
    yield from _replicas(logs, waivers)
    yield from _batches(logs)
    yield from _epochs(logs)
    yield from _learning_rates(logs, waivers)
    yield from _clipping_norms(logs)
    yield from _saves(logs)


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


def unequal_starts(logs: list[RankLog], waivers: Waivers) -> Iterator[Finding]:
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
            f"The ranks started from different weights: {name_some(list(unequal))} differed between them "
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
        why = UNMANAGED
        remedy = (
            "Shard the module that holds them too, or average the gradients of these parameters yourself."
        )
    elif len({piece.before for piece in pieces}) > 1:
        why = "They differed before the step."
        remedy = "Give all replicas the same weights: the same seed, or a broadcast, before training."
    else:
        why = "They were equal before the step."
        remedy = "Let the last backward before a step reduce the gradients, and give all ranks the same "
        remedy += "learning rate and clipping norm."
    ranks = tuple(holders[first])
    what = f"{name_ranks(ranks).capitalize()} hold copies of {names} that differ. {why}"
    yield Finding(Rule.REPLICAS, Blame.SCRIPT, what, remedy, number, ranks, line)


def _batches(logs: list[RankLog]) -> Iterator[Finding | Unchecked]:
    fed = defaultdict(list)
    # Where a run breaks off, one rank may be a step ahead.
    common = min((len(log.steps) for log in logs if log.steps), default=0)
    for log in logs:
        if batches := tuple(batch for step in log.steps[:common] for batch in step.batches if batch[1]):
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
        repeats = 1 < len(set(batches)) < len(batches)
        places = [(step.number, step.epoch_repeated_at) for step in log.steps if repeats]
        # Other samplers than PyTorch's, and batches that reach the model with noise in them.
        starts = [each for each in log.entries(Moment) if each.begins_epoch and each.fetched]
        places += [(b.step, b.reshuffled_alike_at) for a, b in pairwise(starts) if a.fetched == b.fetched]
        if again := next((place for place in places if place[1]), None):
            yield Finding(
                Rule.BATCHES,
                Blame.SCRIPT,
                "Every epoch has the same batches in the same order, although the sampler shuffles.",
                "Call `sampler.set_epoch(epoch)` before each epoch.",
                again[0],
                (log.rank,),
                again[1],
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
            what = f"The shards of {name} are stepped with different learning rates: {listed}."
            yield Finding(Rule.UPDATES, Blame.SCRIPT, what, remedy, number, tuple(by_rank), line)
            return


def differ(values: Sequence[float]) -> bool:
    """By more than ranks can round a number that they all compute."""
    return all(map(math.isfinite, values)) and not math.isclose(min(values), max(values), rel_tol=1e-3)


def _clipping_norms(logs: list[RankLog]) -> Iterator[Finding]:
    """Whether or not a norm was large enough to clip."""
    calls: dict[tuple[int, str, tuple[int, ...]], dict[int, ClippingNorm]] = defaultdict(dict)
    for log in logs:
        for norm in log.norms:
            calls[norm.step, norm.line, norm.group].setdefault(log.rank, norm)
    for (step, line, _), by_rank in calls.items():
        if differ([norm.value for norm in by_rank.values()]):
            listed = ", ".join(f"{norm.value:.4g} on rank {rank}" for rank, norm in list(by_rank.items())[:4])
            what = f"{LOCAL_NORM} The ranks found different norms: {listed}."
            yield Finding(Rule.CLIPPING, Blame.SCRIPT, what, LOCAL_NORM_REMEDY, step, tuple(by_rank), line)
            return


def _saves(logs: list[RankLog]) -> Iterator[Finding]:
    by_step: dict[int, list[tuple[int, Saved]]] = defaultdict(list)
    for log in logs:
        for save in log.saves:
            by_step[save.step] += [(log.rank, save)] if save.shards_given_to else []
    for step, saves in sorted(by_step.items()):
        for _, save in saves:
            # Ranks may save their shards from different lines, but then each from one of its own.
            alone = {rank for rank, each in saves if len(_ranks_at(saves, each.line)) == 1}
            ranks = sorted(alone if len(alone) > 1 else _ranks_at(saves, save.line))
            is_shared = bool(save.path) and len({rank for rank, each in saves if each.path == save.path}) > 1
            if len(ranks) == 1 or is_shared:
                how = "the ranks overwrite each other's file" if is_shared else "only one rank saves them"
                yield Finding(
                    Rule.SAVES,
                    Blame.SCRIPT,
                    f"`{save.shards_given_to}` is given shards, and {how}. The other shards are lost.",
                    "Gather first, with `get_state_dict` and `full_state_dict=True` on every rank. Or give "
                    "the sharded state dict itself to `torch.distributed.checkpoint.save`.",
                    step,
                    tuple(ranks),
                    save.line,
                )
                return


def _ranks_at(saves: list[tuple[int, Saved]], line: str) -> set[int]:
    return {rank for rank, save in saves if save.line == line}


def _finite(logs: list[RankLog], waivers: Waivers) -> Iterator[Finding]:
    steps = [(log.rank, step) for log in logs for step in log.steps]
    for rank, step in sorted(steps, key=lambda each: (each[1].number, not each[1].unset_buffers)):
        pieces = {name: p for name, p in step.pieces.items() if not waivers.cover(Rule.FINITE, name)}
        if not (broken := [name for name, piece in pieces.items() if not piece.is_finite]):
            continue
        what = f"The step left NaN or infinity in {name_some(broken)}."
        remedy = "Look for a loss over no tokens, a division by zero, or float16 without a gradient scaler."
        unset = [name for name, piece in pieces.items() if not piece.was_finite] or step.unset_buffers
        if unset and step.number > 1:  # it happened in a step that was not described
            what, unset = f"Before this step, {name_some(unset)} had become NaN or infinite.", []
        elif unset:
            what = f"{name_some(unset)} held no values when training began, and the weights are not finite."
            remedy = "After `to_empty`, initialise or load every parameter and every buffer, also those "
            remedy += "that a checkpoint leaves out."
        line = step.emptied_at if unset and step.emptied_at else step.line
        yield Finding(Rule.FINITE, Blame.SCRIPT, what, remedy, step.number, (rank,), line)
        return
