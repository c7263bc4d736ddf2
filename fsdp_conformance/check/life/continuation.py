"""The steps after a restart, against those of the run that went straight on.

A run that is merely not identical gets a note. It is harmed if its schedule changes, if it loses data, if its
ranks come to do the same, or if it misses a place that the script has tried to restore.
"""

import math
import os
import re
import statistics
from collections.abc import Iterator

from fsdp_conformance.check.invariants import name_some
from fsdp_conformance.check.journal import Augmented, Evaluated, Exported, Moment, Score, State, ToldToResume
from fsdp_conformance.check.life.history import History, equal
from fsdp_conformance.check.life.restart import Restart
from fsdp_conformance.check.records import Evidence, Finding, Note, Run
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.report.text import count, name_ranks

_POSITION = re.compile(
    r"(?i)loader|sampler|consumed|cursor|"
    r"offset|position\b|data_?(state|pos|iter)|batch_?(idx|index)|in_epoch"
)
_COUNTER = re.compile(r"(?i)step|epoch|iter")
_GENERATOR = re.compile(r"(?i)rng|random_?state|generator_?state")
_RESTORE_DATA = (
    "Save the epoch and the number of batches that each rank has used in it. Call `set_epoch` with that "
    "epoch, and skip those batches once."
)
_RESTORE_GENERATORS = "Save each rank's generators under its own key, and restore them after all seeding."
#: Once the data differs, a schedule that goes by epochs may follow it.
_STEPS_WITHOUT_DATA = 3
#: Correlations of inputs, over enough values that chance does not reach the first.
_ALIKE, _UNLIKE, _FEWEST_GLIMPSED = 0.9, 0.6, 24


class Continuation:
    """`again` is a second run of the first steps, which shows in what the script repeats itself."""

    def __init__(self, restart: Restart, straight: Run, again: Run) -> None:
        self._restart, self._straight, self._again = restart, straight, again
        self._theirs, self._ours, self._repeated = (
            [log.entries(Moment) for log in run.logs] for run in (straight, restart.resumed, again)
        )
        #: How many steps lie before the resumed run's first, and how many both runs have after those.
        self._past = restart.step - 1
        self._length = min(*map(len, self._ours), min(map(len, self._theirs)) - self._past)
        self._starts = {each.step for each in self._theirs[0] if each.begins_epoch} | {1}
        self.has_same_data = True

    def compare(self, *, with_same_ranks: bool) -> list[Finding | Note]:
        if not with_same_ranks:
            return list(self._settings(1))
        results: list[Finding | Note] = []
        parted = next((i for i in range(self._length) if not self._is_same_data(i)), self._length)
        self.has_same_data = parted == self._length
        repeats = all(a.fed == b.fed for a, b in self._repetitions())
        if not self.has_same_data:
            results.append(
                self._data(parted) if repeats else self._note("the batches differ, as in any two runs.")
            )
        if all(a.draws == b.draws for a, b in self._repetitions()):
            results += self._draws()
        is_exact = self.has_same_data and not any(map(self._other_draws, range(self._length)))
        steps = self._length
        if not is_exact and (not self.has_same_data or self._straight.entries(Score)):
            later = (step - 1 - self._past for step in self._starts if step > self._past + 1 + parted)
            steps = min(steps, max(parted, _STEPS_WITHOUT_DATA) if not self.has_same_data else 1, *later)
        results = [*self._settings(steps), *results, *self._duration(is_exact)]
        if is_exact and not results:
            results += self._outcome()
        findings = [each for each in results if isinstance(each, Finding)]
        return [*findings[:1], *(each for each in results if isinstance(each, Note))]

    def _note(self, what: str) -> Note:
        return Note(Rule.RESUME, self._restart.sentence(what))

    def _pairs(self, index: int) -> list[tuple[Moment, Moment]]:
        """For each rank, the straight run's step and the resumed run's."""
        return [(a[self._past + index], b[index]) for a, b in zip(self._theirs, self._ours, strict=False)]

    def _repetitions(self) -> Iterator[tuple[Moment, Moment]]:
        for theirs, again in zip(self._theirs, self._repeated, strict=True):
            yield from zip(theirs, again, strict=False)

    def _settings(self, steps: int) -> Iterator[Finding]:
        if any(a.settings != b.settings for a, b in self._repetitions()):  # it follows the clock
            return
        for index in range(min(steps, self._length)):
            theirs, ours = self._pairs(index)[0]
            for name in (name for name in theirs.settings if name in ours.settings):
                if not math.isclose(theirs.settings[name], ours.settings[name], rel_tol=1e-5):
                    kind = "a learning rate" if name.startswith("lr ") else f"`{name.split()[0]}`"
                    what = (
                        f"the run has lost its schedule: step {theirs.step} has "
                        f"{kind} of {ours.settings[name]:.6g} in "
                        f"place of {theirs.settings[name]:.6g}."
                    )
                    remedy = (
                        "Save the scheduler's state after its step. Build the scheduler before the "
                        "optimizer's state is loaded, then load both, and the number of the step."
                    )
                    yield self._restart.finding(what, remedy)
                    return

    def _other_draws(self, index: int) -> list[str]:
        return [
            place
            for theirs, ours in self._pairs(index)
            for place, draw in theirs.draws.items()
            if place in ours.draws and ours.draws[place].state != draw.state
        ]

    def _is_same_data(self, index: int) -> bool:
        """Or it cannot be told, since the inputs have other noise in them."""
        others = self._other_draws(index)
        for theirs, ours in self._pairs(index):
            is_noisy = any(
                not d.is_mask and not d.is_in_module for p, d in theirs.draws.items() if p in others
            )
            if theirs.fed == ours.fed:
                continue
            if theirs.fetched != ours.fetched if theirs.fetched and ours.fetched else not is_noisy:
                return False
        return True

    def _data(self, index: int) -> Finding | Note:
        what, is_harmed = self._describe_data(index)
        # A script that never asks its trainer to resume has not had its say on the data.
        if is_harmed and not self._restart.resumed.entries(ToldToResume):
            return self._restart.finding(f"the run has lost its position in the data: {what}", _RESTORE_DATA)
        return self._note(f"the run does not keep its position in the data: {what}")

    def _describe_data(self, index: int) -> tuple[str, bool]:
        pairs, step = self._pairs(index), self._past + 1 + index
        theirs, ours = next((a, b) for a, b in pairs if a.fed != b.fed)
        if len({b.fetched or b.fed for _, b in pairs}) < len({a.fetched or a.fed for a, _ in pairs}):
            return f"from step {step} on, ranks get the same batches.", True
        sources = [
            each.step
            for own in self._theirs
            for each in own
            if (ours.fed and ours.fed[0] in each.fed) or (ours.fetched and ours.fetched == each.fetched)
        ]
        under_noise = [] if sources else self._under_noise(theirs, ours)
        sources += under_noise
        if index and ours.begins_epoch != theirs.begins_epoch:
            return f"the epoch ends {'early' if ours.begins_epoch else 'late'}, at step {step}.", True
        if not sources:
            later = range(index + 1, self._length)
            ends = [[i for i in later if self._pairs(i)[0][side].begins_epoch][:1] for side in (0, 1)]
            is_last = (
                not ends[0] and not self._straight.is_unfinished and not self._restart.resumed.is_unfinished
            )
            keeps_place = ends[0] == ends[1] and (ends[0] or (is_last and self._saves(_POSITION)))
            if keeps_place and step not in self._starts and not self._straight.entries(Augmented):
                return "the rest of the epoch has another order, so samples come twice or not at all.", True
            return f"step {step} gets other batches.", False
        source = min(sources, key=lambda each: (each not in self._starts, abs(each - step)))
        what = f"step {step} gets the batches of step {source}"
        if source not in self._starts:
            return f"{what}, so {'some come twice' if source <= step else 'some are skipped'}.", True
        if source == 1 and self._is_single_pass(may_be_drawn=not under_noise):
            return f"{what}, so the start of the data is used twice, and its end never.", True
        has_old_order = source < max(each for each in self._starts if each <= step)
        is_numbered = self._straight.saw(Evidence.LATER_EPOCH) and self._saves(re.compile("^epoch$"))
        has_tried = (step not in self._starts and self._saves(_POSITION)) or (has_old_order and is_numbered)
        return f"{what}, where an epoch begins.", has_tried

    def _saves(self, pattern: re.Pattern[str]) -> bool:
        exports = self._restart.exports
        return any(
            pattern.search(key) for each in exports for key in (*each.keys, os.path.basename(each.path))
        )

    def _under_noise(self, due: Moment, ours: Moment) -> list[int]:
        """The steps whose input is clearly this one's, apart from some noise."""
        if _likeness(due, ours) > _UNLIKE:
            return []
        return [each.step for own in self._theirs for each in own if _likeness(each, ours) > _ALIKE]

    def _is_single_pass(self, *, may_be_drawn: bool) -> bool:
        own, resumed = self._theirs[0], self._restart.resumed
        has_generator = any(each.has_unseen_generator for each in resumed.entries(State))
        is_drawn = may_be_drawn and has_generator and not own[-1].fetched
        is_once = self._starts == {1} and len({each.fed for each in own}) == len(own)
        keeps_length = not resumed.is_unfinished or self._saves(_COUNTER)
        return is_once and keeps_length and not is_drawn and not self._straight.is_unfinished

    def _draws(self) -> Iterator[Finding | Note]:
        if self._length < 1:
            return
        pairs = self._pairs(0)
        later = self._pairs(min(1, self._length - 1))
        for place, draw in pairs[0][0].draws.items():
            if (
                draw.is_mask
                and place in later[0][0].draws
                and not any(place in b.draws for _, b in pairs + later)
            ):
                what = f"dropout no longer runs at {place}."
                yield self._restart.finding(what, "Call `model.train()` after loading and evaluating.")
                return
        # Only what PyTorch draws has a shape, and is known to serve the training.
        places = [p for p in self._other_draws(0) if all(p in a.draws and p in b.draws for a, b in pairs)]
        for place in (place for place in places if pairs[0][0].draws[place].shape):
            theirs, ours = ([each[side].draws[place].state for each in pairs] for side in (0, 1))
            if len(set(ours)) < len(set(theirs)):
                ranks = tuple(rank for rank, state in enumerate(ours) if ours.count(state) > 1)
                owner = f"rank {theirs.index(ours[ranks[0]])}'s" if ours[ranks[0]] in theirs else "the same"
                what = (
                    f"the run has lost the ranks' own random generators: {name_ranks(ranks)} all go on with "
                    f"{owner} random numbers at {place}, which differed between them before."
                )
                yield self._restart.finding(what, _RESTORE_GENERATORS, ranks)
            earlier = [
                e.step for e in self._theirs[0] if place in e.draws and e.draws[place].state == ours[0]
            ]
            saved = {state for each in self._restart.exports for state in each.states}
            is_saved = bool(saved & pairs[0][0].first_states)
            is_saved |= not pairs[0][0].draws[place].is_mask and self._saves(_GENERATOR)
            if earlier and earlier[0] <= self._past and is_saved:
                what = (
                    f"the run has lost the state of its random generator, though it saves one: {place} draws "
                    f"the numbers of step {earlier[0]} again."
                )
                yield self._restart.finding(what, _RESTORE_GENERATORS)
        if places:
            yield self._note(f"the run draws other random numbers at {places[0]}, so it is not identical.")

    def _duration(self, is_exact: bool) -> Iterator[Finding]:
        """One that begins its epoch again is longer by that, and an inexact one may stop early."""
        resumed, left = self._restart.resumed, len(self._theirs[0]) - self._past
        is_in_step = self.has_same_data or self._past + 1 in self._starts
        is_steered = (self._straight.entries(Score) and not is_exact) or self._straight.saw(Evidence.DEADLINE)
        made = len(self._ours[0])
        if self._straight.is_unfinished or not is_in_step or is_steered:
            return
        if not self._saves(_COUNTER):  # it trains as long again on purpose
            return
        if made > left or (made < left and not resumed.is_unfinished):
            share = "more than" if made > left else f"{made} of"
            what = f"the run makes {share} the {count(left, 'step')} that were left."
            yield self._restart.finding(
                what, "Save the number of the step and of the epoch, and go on with the next."
            )

    def _outcome(self) -> Iterator[Finding]:
        """With the same state, data, draws and rates, all else must be the same too."""
        restart = self._restart
        theirs, ours, again = map(History, (self._straight, restart.resumed, self._again))
        is_unseen = any(each.has_unseen_generator for each in restart.resumed.entries(State))
        is_fed_alike = all(a.fed == b.fed for index in range(self._length) for a, b in self._pairs(index))
        if not theirs.agrees(again.steps, again, again.steps) or not is_fed_alike:
            return
        steps = range(1, min(ours.steps, theirs.steps - self._past) + 1)
        if parted := next((step for step in steps if not ours.agrees(step, theirs, self._past + step)), 0):
            if not is_unseen:
                what = (
                    f"step {self._past + parted} gives other weights, from the same weights, optimizer "
                    "state, batches, random numbers and learning rate. Something else was lost."
                )
                remedy = (
                    "Look for a counter, a loss weight, a frozen layer or a buffer that changes in training."
                )
                yield restart.finding(what, remedy)
        else:
            yield from self._files({each.numel for each in theirs.parameters.values()})

    def _files(self, sizes: set[int]) -> Iterator[Finding]:
        restart = self._restart
        evaluated = {each.step for each in self._straight.entries(Evaluated)}
        has_scores = len(self._straight.entries(Score)) > 0
        for straight, resumed in zip(self._straight.logs, restart.resumed.logs, strict=True):
            theirs = straight.entries(Exported)
            for ours in (
                e for e in resumed.entries(Exported) if 1 < e.step <= self._length + 1 and e.tensors
            ):
                step, file = self._past + ours.step, os.path.basename(ours.path) or "its file"
                same = [e for e in theirs if e.line == ours.line and os.path.basename(e.path) in (file, "")]
                now = [each for each in same if each.step == step]
                if len(now) == 1 and not ours.is_in_background and (keys := _other_keys(now[0], ours, sizes)):
                    what = f"the weights agree, but step {step - 1} writes other {name_some(keys)} to {file}."
                    yield restart.finding(what, "Save and load all that this is computed from, counters too.")
                elif same and ours.path and not now and step in evaluated and has_scores:
                    what = (
                        f"the run has lost its best score: after step {step - 1} it overwrites {file}, which "
                        "the run that went straight on kept."
                    )
                    yield restart.finding(what, "Save the best score so far, and load it.")


def _likeness(one: Moment, other: Moment) -> float:
    if len(one.glimpse) != len(other.glimpse) or len(one.glimpse) < _FEWEST_GLIMPSED:
        return 0.0
    try:
        return statistics.correlation(one.glimpse, other.glimpse)
    except (statistics.StatisticsError, ValueError):  # constant or not finite
        return 0.0


def _other_keys(theirs: Exported, ours: Exported, sizes: set[int]) -> list[str]:
    known = {(each.container, each.key, each.shape): each.samples for each in theirs.tensors}
    return [
        ".".join(filter(None, (each.container, each.key)))
        for each in ours.tensors
        if math.prod(each.shape) in sizes and len(each.shape) > 1
        if not equal(known.get((each.container, each.key, each.shape), each.samples), each.samples).all()
    ]
