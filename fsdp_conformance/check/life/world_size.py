"""The rule `world-size`: losses, scores, schedules and loaders that depend on how the data is split."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import median

from fsdp_conformance.check.invariants import name_some
from fsdp_conformance.check.journal import Buffers, Evaluated, LoaderEnded, LossTerm, Moment, Score
from fsdp_conformance.check.launch.sizes import Room
from fsdp_conformance.check.records import Blame, Evidence, Finding, Job, Note, Purpose, Run, Unchecked
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.check.runner import ScriptRunner

#: A loss may be computed in 16 bits.
_ROUNDING = 0.02
#: Nearly all data-parallel code takes each batch's own mean, and accepts weights that differ by less.
_ACCEPTED_SPREAD = 2.0
_ODD = 3
_COUNT_GLOBALLY = (
    "Sum the loss, divide it by the number of tokens of the whole step on all ranks, and multiply it by the "
    "number of ranks, over which FSDP averages."
)

#: By step and rank.
_Terms = dict[int, dict[int, list[LossTerm]]]


def check_world_size(run: Run, job: Job, runner: ScriptRunner | None) -> Iterator[Finding | Unchecked | Note]:
    """Without a `runner`, only what the first run shows."""
    terms = _terms(run)
    results = [*(each for own in terms.values() for each in _weights(own)), *_scores(run), *_buffers(run)]
    yield from results
    if run.saw(Evidence.BATCH_NORM):
        what = "Batch norm takes each rank's own statistics, so by design it depends on the batch's split."
        yield Note(Rule.WORLD_SIZE, what)
    if (all_terms := run.entries(LossTerm)) and all(each.is_contrastive for each in all_terms):
        what = "The loss contrasts the samples of one rank's batch, so by design it depends on the split."
        yield Note(Rule.WORLD_SIZE, what)
    if not any(len(by_rank) > 1 for own in terms.values() for by_rank in own.values()):
        why = "the loss is not a sum or a mean over the batch, so the weights of its elements are unknown"
        yield Unchecked((Rule.WORLD_SIZE,), why)
    if runner and not any(isinstance(each, Finding) for each in results):
        yield from _on_odd_ranks(run, job, runner)


def _finding(what: str, remedy: str, step: int, ranks: Iterable[int], line: str) -> Finding:
    return Finding(Rule.WORLD_SIZE, Blame.SCRIPT, what, remedy, step, tuple(ranks), line)


def _terms(run: Run) -> dict[tuple[str, str], _Terms]:
    found: dict[tuple[str, str], _Terms] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for log in run.logs:
        for term in log.entries(LossTerm):
            if term.step <= run.step_count and 0 < term.weight < math.inf:
                found[term.line, term.name][term.step][log.rank].append(term)
    return found


def _spread(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[-1] / ordered[0]


def _weights(terms: _Terms) -> Iterator[Finding | Note]:
    """Unequal weights that add up to the same on each rank come from an average of the rank's own."""
    spreads = {}
    for step, by_rank in terms.items():
        every = [each for own in by_rank.values() for each in own]
        is_averaged = _spread(sum(each.weight * each.count for each in own) for own in by_rank.values())
        is_whole = all(abs(each.count - round(each.count)) < 1e-3 for each in every)
        is_telling = is_whole and is_averaged < 1 + _ROUNDING and not any(e.is_one_sample for e in every)
        is_unequal = _spread(each.count for each in every) > 1
        spreads[step] = _spread(each.weight for each in every) if is_telling and is_unequal else 1.0
    # The last batch of an epoch may be short.
    if (usual := median(spreads.values())) < 1 + _ROUNDING:
        return
    step = max(spreads, key=lambda step: spreads[step])
    by_rank = terms[step]
    first = next(iter(by_rank.values()))[0]
    within = any(_spread(each.weight for each in own) > 1 + _ROUNDING for own in by_rank.values())
    what = (
        f"The loss is averaged over each {'microbatch' if within else 'rank'}'s own tokens, whose numbers "
        f"differ. One token weighs {usual:.2f} times as much as another in a usual step, and "
        f"{spreads[step]:.2f} times in step {step}, so the gradient depends on how the batch is split."
    )
    if first.is_default_mean and usual < _ACCEPTED_SPREAD:
        yield Note(Rule.WORLD_SIZE, f"{what} See {first.line}. {_COUNT_GLOBALLY}")
    else:
        yield _finding(what, _COUNT_GLOBALLY, step, by_rank, first.line)


def _scores(run: Run) -> Iterator[Finding]:
    inputs: dict[int, set[object]] = defaultdict(set)
    for each in run.entries(Evaluated):
        inputs[each.step].add(each.first_batch)
    scores: dict[tuple[int, str], dict[int, Score]] = defaultdict(dict)
    for log in run.logs:
        for score in log.entries(Score):
            if math.isfinite(score.value):
                scores[score.step, score.line].setdefault(log.rank, score)
    for (step, line), by_rank in sorted(scores.items()):
        first, values = next(iter(by_rank.values())), [each.value for each in by_rank.values()]
        use = "that steers the learning rate" if first.steers_schedule else "that is held against the best"
        # An unsharded copy is evaluated unseen, but not in every step.
        is_rare = 2 * sum(line == other for _, other in scores) <= run.step_count
        is_score = bool(inputs[step]) or is_rare or first.steers_schedule
        if is_score and not math.isclose(min(values), max(values), rel_tol=1e-5):
            listed = ", ".join(f"{each.value:.5g} on rank {rank}" for rank, each in list(by_rank.items())[:4])
            what = f"The score {use} is each rank's own, from its part of the data: {listed}."
        elif len(inputs[step]) > 1 and not first.is_combined:
            what = (
                f"The validation score {use} covers only one rank's part of the data: the ranks evaluate "
                "different batches, and nothing is reduced before it is used."
            )
        else:
            continue
        remedy = "All-reduce the sum and the count, then divide. In Lightning, log with `sync_dist=True`."
        yield _finding(what, remedy, step, by_rank, line)
        return


def _buffers(run: Run) -> Iterator[Finding]:
    """DDP broadcasts buffers in every forward, and FSDP never does."""
    group = next((each.group for each in run.logs[0].entries(Moment)), ())
    by_step: dict[int, list[dict[str, str]]] = defaultdict(list)
    for each in (each for log in run.logs if log.rank in group for each in log.entries(Buffers)):
        by_step[each.step].append(each.digests)
    apart = [
        {name for name in ranks[0] if len({own[name] for own in ranks if name in own}) > 1}
        for _, ranks in sorted(by_step.items())
    ]
    if len(apart) > 2 and (names := sorted(apart[-1] & apart[-2] - apart[0])):
        what = (
            f"The ranks began with equal {name_some(names)}, and each updates them from its own batches. "
            "So they train different models, and a checkpoint has only one rank's buffers."
        )
        remedy = (
            "All-reduce the statistics before they update a buffer. Unlike DDP, FSDP does not broadcast it."
        )
        yield _finding(what, remedy, max(by_step), group, "")


def _on_odd_ranks(run: Run, job: Job, runner: ScriptRunner) -> Iterator[Finding | Note]:
    """Only where it can tell something: a split of the script's own, or a factor that follows the ranks."""
    ranks, moments = len(run.logs), run.logs[0].entries(Moment)
    is_flat = all(" x " not in mesh for log in run.logs for setup in log.setups for mesh in setup.meshes)
    if not job.goes_on or ranks % 2 or job.room.most < _ODD or not moments or not is_flat:
        return
    scales = {} if run.saw(Evidence.DIVIDE_FACTOR) else _scales(run)
    is_scaled = any(
        math.isclose(scale, ranks**power, rel_tol=1e-3) for scale in scales.values() for power in (1, -1)
    )
    ends = [2] * is_scaled
    evaluations = [each.step for each in run.logs[0].entries(Evaluated) if not each.is_even]
    # A frozen model that runs in every step is a teacher.
    if run.saw(Evidence.EVALUATION) or len(evaluations) < run.step_count:
        ends += evaluations[:1]
    ran_out = [each.step for each in run.logs[0].entries(LoaderEnded)]
    evaluated = {each.step for each in run.entries(Evaluated)}
    ends += ([step for step in ran_out if step not in evaluated] or ran_out)[:1]
    if run.saw(Evidence.HURRIED_SCHEDULE) and not run.is_unfinished:
        ends += [run.step_count + 1]
    if not ends:
        return
    room = Room(job.room.most, 1, _ODD)
    odd = runner.run(replace(job, purpose=Purpose.ODD_RANKS, room=room, steps=0, last_step=max(ends)))
    for each in odd.findings:
        yield replace(each, rule=Rule.WORLD_SIZE, what=f"On {_ODD} ranks the script would hang. {each.what}")
    if odd.failure:
        yield Note(Rule.WORLD_SIZE, f"The script could not be tried on {_ODD} ranks. {odd.failure}")
    elif not odd.findings:
        yield from _compare_scales(ranks, scales, _scales(odd))
        yield from _compare_schedules(run, odd)


def _scales(run: Run) -> dict[tuple[str, str], float]:
    """What all elements together count for in the first step's gradient. It is 1 for their mean."""
    return {
        key: sum(each.weight * each.count for own in terms[1].values() for each in own) / len(terms[1])
        for key, terms in _terms(run).items()
        if 1 in terms and all(each.is_counted for own in terms[1].values() for each in own)
    }


def _compare_scales(
    ranks: int, scales: dict[tuple[str, str], float], odd: dict[tuple[str, str], float]
) -> Iterator[Finding]:
    for key in scales.keys() & odd.keys():
        for power in (1, -1):
            if all(
                math.isclose(a, b**power, rel_tol=1e-3) for a, b in ((scales[key], ranks), (odd[key], _ODD))
            ):
                what = (
                    f"The gradient is {scales[key]:.3g} times that of the mean loss on {ranks} ranks, and "
                    f"{odd[key]:.3g} times on {_ODD}. Clipping, Adam's epsilon and SGD all feel that."
                )
                remedy = "FSDP averages gradients over the ranks. Count the ranks exactly once in the loss."
                yield _finding(what, remedy, 1, range(ranks), key[0])


def _compare_schedules(run: Run, odd: Run) -> Iterator[Finding]:
    """The peak may follow the size of the batch. The shape over the same number of steps may not."""
    rates = [[each.learning_rate for each in one.logs[0].stepped if not each.optimizer] for one in (run, odd)]
    is_comparable = run.saw(Evidence.HURRIED_SCHEDULE) and not odd.is_unfinished and not run.is_unfinished
    if not is_comparable or len(rates[0]) != len(rates[1]) or not all(map(max, rates)):
        return
    for step, (ours, theirs) in enumerate(zip(*rates, strict=True), 1):
        if abs(ours / max(rates[0]) - theirs / max(rates[1])) > 5 * _ROUNDING:
            what = (
                f"The schedule runs faster on more ranks: step {step} of {len(rates[0])} has a learning rate "
                f"of {ours:.4g} on {len(run.logs)} ranks, and of {theirs:.4g} on {_ODD}."
            )
            remedy = (
                "Accelerate steps a prepared scheduler once for each process. Multiply its numbers of steps "
                "by `num_processes`, or set `step_scheduler_with_optimizer=False`."
            )
            yield _finding(what, remedy, step, range(len(run.logs)), run.logs[0].steps[0].line)
            return
