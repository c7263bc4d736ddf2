"""The rule `randomness`: ranks draw different numbers for different data, and the same for the same."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from fsdp_conformance.check.journal import Augmented, Catalogue, Draw, Evaluated, Moment
from fsdp_conformance.check.records import Blame, Finding, Note, Run, Unchecked
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.report.text import count, name_ranks

#: The first step also has what building the model draws.
_FEWEST_STEPS = 2
_SEED_BY_RANK = (
    "Once the model is built, seed each data-parallel rank differently, as with "
    "`torch.manual_seed(seed + rank)`. Ranks that share a batch need the same seed."
)


def check_randomness(run: Run) -> Iterator[Finding | Unchecked | Note]:
    moments = {log.rank: log.entries(Moment)[1:] for log in run.logs}
    steps = min(map(len, moments.values()))
    if steps < _FEWEST_STEPS:
        yield Unchecked((Rule.RANDOMNESS,), f"it takes {_FEWEST_STEPS + 1} steps, and there were {steps + 1}")
        return
    moments = {rank: own[:steps] for rank, own in moments.items()}
    # What only some steps draw is for an evaluation or for an epoch's order.
    places = [
        p for p in moments[0][0].draws if all(p in each.draws for own in moments.values() for each in own)
    ]
    for place in places:
        yield from _judge(run, place, moments)
    yield from _augmentations(run, moments)
    yield from _left_in_eval_mode(run)
    if not places and not run.entries(Augmented):
        yield Unchecked((Rule.RANDOMNESS,), "its steps draw no random numbers", is_inapplicable=True)


def _finding(what: str, remedy: str, ranks: tuple[int, ...], place: str) -> Finding:
    return Finding(Rule.RANDOMNESS, Blame.SCRIPT, what, remedy, 1, ranks, place.rpartition(" (")[0])


def _judge(run: Run, place: str, moments: dict[int, list[Moment]]) -> Iterator[Finding | Note]:
    states = {rank: [each.draws[place].state for each in own] for rank, own in moments.items()}
    fed = {rank: [each.fed for each in own] for rank, own in moments.items()}
    first = moments[0][0]
    draw = first.draws[place]
    is_noise = not draw.is_mask and all(_is_per_sample(each.draws[place], each) for each in moments[0])
    is_model_parallel = any(each.is_model_parallel for each in run.entries(Catalogue))
    for pair in combinations(moments, 2):
        one, other = (moments[rank][0].group for rank in pair)
        are_equal, share_data = states[pair[0]] == states[pair[1]], fed[pair[0]] == fed[pair[1]]
        ranks = name_ranks(pair).capitalize()
        if pair[1] in one and are_equal and not share_data:
            # Integers may be positions in the rank's own data, and NumPy may draw anything.
            is_unclear = not draw.shape or (place.endswith("(random)") and not draw.is_in_module)
            if _share_an_input(*(moments[rank] for rank in pair)) if is_unclear else is_noise:
                what = (
                    f"{ranks} draw the same {_describe(draw, place)} for different data, "
                    f"in all {count(len(states[0]) + 1, 'step')}."
                )
                yield _finding(what, _SEED_BY_RANK, pair, place)
            elif draw.is_mask and math.prod(draw.shape) > 1:
                what = "Data-parallel ranks draw the same dropout masks, since they have the same seed."
                yield Note(Rule.RANDOMNESS, what)
        is_in_both = is_model_parallel and one != other and pair[0] in one and pair[1] in other
        are_peers = is_in_both and one.index(pair[0]) == other.index(pair[1])
        # Numbers that the script broadcasts afterwards give equal inputs.
        if are_peers and is_noise and not (are_equal or share_data or draw.is_in_module):
            what = f"{ranks} compute parts of one forward, but draw different random numbers for it."
            yield _finding(what, "Seed by the data-parallel rank, not by the global one.", pair, place)
    if is_noise and len(set(states[0])) == 1 and len(set(fed[0])) > 1:
        what = f"Every step draws the same {_describe(draw, place)} for different data."
        yield _finding(what, "Seed the generator once, or with the number of the step.", (0,), place)


def _left_in_eval_mode(run: Run) -> Iterator[Finding]:
    log = run.logs[0]
    masks = {e.step: [place for place, draw in e.draws.items() if draw.is_mask] for e in log.entries(Moment)}
    first = next((each.step for each in log.entries(Evaluated) if each.step > 1), 0)
    before = [own for step, own in masks.items() if step < first]
    after = [own for step, own in masks.items() if first <= step < first + _FEWEST_STEPS]
    if before and all(before) and len(after) == _FEWEST_STEPS and not any(after):
        what = f"Dropout runs in every step up to {first - 1}, and stops after the evaluation that follows."
        remedy, line = "Call `model.train()` after each evaluation.", before[-1][0].rpartition(" (")[0]
        yield Finding(Rule.RANDOMNESS, Blame.SCRIPT, what, remedy, first, (0,), line)


def _describe(draw: Draw, place: str) -> str:
    return f"random numbers of shape {list(draw.shape)}" if draw.shape else f"numbers from {place}"


def _share_an_input(ours: list[Moment], theirs: list[Moment]) -> bool:
    """One that is new in each step, with a value for each sample, as timesteps are."""
    shared = [set(a.fed[0]) & set(b.fed[0]) for a, b in zip(ours, theirs, strict=True) if a.fed and b.fed]
    changing = [each - set.intersection(*shared) for each in shared]
    rows = {shape[0] for shape in ours[0].shapes if shape} - {1}
    return bool(shared) and all(any(size in rows for size, _, _ in each) for each in changing)


def _is_per_sample(draw: Draw, moment: Moment) -> bool:
    """Ranks may well share a single choice, or a draw for the global batch of which each takes its part."""
    numel, rows = math.prod(draw.shape), {shape[0] for shape in moment.shapes if shape}
    if numel < 2 or draw.times >= max(2, len(moment.group)) * len(moment.fed):
        return False
    fits = draw.shape[0] in rows and (draw.is_in_module or numel == draw.shape[0])
    return fits or any(shape[:1] == draw.shape[:1] and math.prod(shape) == numel for shape in moment.shapes)


def _augmentations(run: Run, moments: dict[int, list[Moment]]) -> Iterator[Finding]:
    states: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for log in run.logs:
        for each in log.entries(Augmented):
            states[each.where][log.rank].add(each.state)
    for where, by_rank in states.items():
        for one, other in combinations(by_rank, 2):
            shared = len(by_rank[one] & by_rank[other])
            differ = [each.fed for each in moments[one]] != [each.fed for each in moments[other]]
            is_most = shared >= _FEWEST_STEPS and 2 * shared > len(by_rank[one])
            if other in moments[one][0].group and differ and is_most:
                what = f"Ranks {one}, {other} draw the same augmentations for different samples of `{where}`."
                yield _finding(what, _SEED_BY_RANK, (one, other), "")
