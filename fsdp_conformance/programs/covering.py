"""Programs among which every two, or every three, of an implementation's choices meet at least once.

A library for covering arrays would minimise the number of rows. Here rows differ tenfold in cost, and most
factors of a row keep their default, so this minimises time.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations
from typing import Any

import numpy

from fsdp_conformance.programs.factors import CHOICES, EITHER, LACKING
from fsdp_conformance.programs.program import API_FEATURES, Pair, Program, compatible, pairs_of

APIS = frozenset(map(str, API_FEATURES.values()))
_MOST_CHOICES = 24
#: How many rows are grown for each that is kept, by strength.
_TRIES = {2: 12, 3: 4}
#: By how much a choice, or any of a factor, slows a program. They multiply.
_COSTS = {
    "mesh": 2.2,
    "mesh=one": 0.5,
    "mesh=replicas": 1.0,
    "mesh=three": 1.6,
    "microbatches": 1.5,
    "microbatches=mixed": 2.0,
    "passes": 1.4,
    "passes=staggered": 1.8,
    "passes=method": 1.0,
    "route=twice": 1.3,
    "units=every": 1.7,
    "units=nested": 1.2,
    "units=inner": 1.2,
}
#: Nothing is sharded on these meshes, so two other choices that meet there have not been tried.
_UNSHARDED = frozenset({"mesh=one", "mesh=replicas", "reshard=no_shard"})


def cost(program: Program) -> float:
    """In runs of the simplest program."""
    return float(numpy.prod([_slowdown(name) for name in program.spelled_out]))


def _slowdown(name: str) -> float:
    return _COSTS.get(name, _COSTS.get(name.partition("=")[0], 1.0))


@dataclass(frozen=True)
class Covering:
    """For an implementation that offers these choices, and these of PyTorch's APIs."""

    choices: frozenset[str]
    apis: frozenset[str]
    owns_tools: bool

    @cached_property
    def rows(self) -> tuple[Program, ...]:
        """Every pair is in one of them. The first `first_rows` make every choice."""
        return tuple(_Search(self, 2).rows())

    @cached_property
    def first_rows(self) -> int:
        last_new = {name: number for number, row in reversed([*enumerate(self.rows)]) for name in _tried(row)}
        return max(last_new.values(), default=-1) + 1

    @cached_property
    def duties(self) -> tuple[set[Pair], ...]:
        """For each row, the pairs that no earlier one has."""
        seen: set[Pair] = set()
        duties = []
        for row in self.rows:
            duties.append({pair for pair in pairs_of(row) if not _tried(row).isdisjoint(pair)} - seen)
            seen |= duties[-1]
        return tuple(duties)


#: Each search is made once in a process.
covering = cache(Covering)


@cache
def triples(wanted: Covering, failing: frozenset[Program]) -> tuple[Program, ...]:
    """What its rows need beside them to have every triple that holds no `failing` choice or pair."""
    causes = {program.choices for program in failing}
    return tuple(_Search(wanted, 3, causes).rows())


def _is_clear(names: Collection[str], causes: Collection[frozenset[str]]) -> bool:
    present = Program(frozenset(names)).spelled_out
    return not any(frozenset(part) in causes for size in (1, 2) for part in combinations(present, size))


def _tried(row: Program) -> frozenset[str]:
    """The choices whose meetings in this row count."""
    return row.choices & _UNSHARDED or row.choices


class _Search:
    """Greedy. Each try starts from a tuple that is still open, and takes the choice that closes the most.

    All tries of a row grow at once, as the rows of an array.
    """

    def __init__(self, wanted: Covering, strength: int, causes: Collection[frozenset[str]] = ()) -> None:
        self._names = names = [n for n in CHOICES if n in wanted.choices and _is_clear([n], causes)]
        self._strength = strength
        # Unlike `default_rng`, its numbers are the same in every release, and so are the rows.
        self._random = numpy.random.RandomState(0)
        self._fits = fits = numpy.zeros((len(names),) * 2, bool)
        for (i, one), (j, other) in combinations(enumerate(names), 2):
            go_together = compatible(one, other, wanted.owns_tools)
            go_together = go_together and (not causes or _is_clear((one, other), causes))
            fits[i, j] = fits[j, i] = go_together and _has_an_api((one, other), wanted.apis)
        #: No API runs a program that has a choice from each of these sets.
        self._clash = numpy.array(
            [[CHOICES[name].api == EITHER for name in names]]
            + [[not lacks.isdisjoint(CHOICES[name].needs) for name in names] for lacks in LACKING.values()],
            bool,
        )
        spelled_out = [Program(frozenset({name})).spelled_out for name in names]
        factors = sorted({name.partition("=")[0] for name in _COSTS})
        #: Of each choice, by the factor that it slows the program through.
        self._costs = numpy.array(
            [
                [max((_slowdown(n) for n in each if n.startswith(f"{f}=")), default=1.0) for f in factors]
                for each in spelled_out
            ]
        ).reshape(len(names), len(factors))
        self._costs = numpy.maximum(self._costs, 1.0)
        self._unsharded = numpy.array([name in _UNSHARDED for name in names], bool)
        self._open = fits.copy() if strength == 2 else fits[:, :, None] & fits[:, None, :] & fits[None, :, :]
        self._unmade = numpy.ones(len(names), bool)
        for program in wanted.rows if strength > 2 else ():
            if _is_clear(program.choices, causes):
                self._close([names.index(name) for name in program.choices])

    def rows(self) -> Iterator[Program]:
        while self._open.any():
            row = self._best_row()
            self._close(row)
            yield Program(frozenset(self._names[index] for index in row))
        for index in numpy.flatnonzero(self._unmade):  # It goes with no other choice.
            yield Program(frozenset({self._names[index]}))

    def _close(self, row: list[int]) -> None:
        tried = [index for index in row if self._unsharded[index]] or row
        self._unmade[tried] = False
        for position in range(self._strength):
            axes = [tried if axis == position else row for axis in range(self._strength)]
            self._open[numpy.ix_(*axes)] = False

    def _best_row(self) -> list[int]:
        count, tries = len(self._names), _TRIES[self._strength]
        everyone, alone = numpy.arange(tries), self._costs.prod(1)
        # A tuple is worth what it would cost later, and more if its choices have many partners left.
        demand = self._open.reshape(count, -1).sum(1)
        urgency = alone * (1 + demand / demand.max()) * numpy.where(self._unmade, 8, 1)
        worth: Any = urgency * urgency[:, None]
        if self._strength == 2:
            starts = self._starts(self._open * worth, tries)
        else:  # There are too many triples to weigh them all for each row.
            first = (demand * urgency).argmax()
            starts = numpy.vstack([[first] * tries, self._starts(self._open[first] * worth, tries)])
        chosen, allowed = numpy.zeros((tries, count), bool), numpy.ones((tries, count), bool)
        gains, total = numpy.zeros((tries, count)), numpy.zeros(tries)
        costs = numpy.ones((tries, self._costs.shape[1]))
        noise = 1 + self._random.random_sample((tries, count)) / 4
        is_unsharded = self._unsharded[starts].any(0)
        for step in range(_MOST_CHOICES):
            if step < self._strength:
                best, grows = starts[step], numpy.ones(tries, bool)
            else:
                slower = (numpy.maximum(costs[:, None], self._costs) / costs[:, None]).prod(2)
                present = chosen @ self._clash.T
                clashes = (~present & (present.sum(1, keepdims=True) == 2)) @ self._clash
                is_open = allowed & ~clashes & ~self._unsharded & (gains > 0)
                score = is_open * gains * noise / slower**4
                score *= 2 * gains >= (slower - 1) * total[:, None]  # A costly choice must pay its way.
                best = score.argmax(1)
                grows = score[everyone, best] > 0
                if not grows.any():
                    break
            total += gains[everyone, best] * grows
            new = (
                self._open[best] * worth[best] if self._strength == 2 else self._closed(best, chosen, urgency)
            )
            counts = grows & (~is_unsharded | self._unsharded[best] | (self._strength > 2))
            gains += new * counts[:, None]
            chosen[everyone, best] |= grows
            allowed &= self._fits[best] & grows[:, None]
            costs = numpy.where(grows[:, None], numpy.maximum(costs, self._costs[best]), costs)
        return numpy.flatnonzero(chosen[(total / costs.prod(1)).argmax()]).tolist()

    def _closed(self, added: Any, chosen: Any, urgency: Any) -> Any:
        """For each try, the worth of the triples that a further choice would close with the added one."""
        sums = [urgency[row] @ self._open[index, row] for index, row in zip(added, chosen, strict=True)]
        return numpy.array(sums) * urgency * urgency[added, None]

    def _starts(self, worth: Any, tries: int) -> Any:
        """The indices of open pairs, by position in the pair. Those that are worth most come first."""
        places = numpy.flatnonzero(worth)
        drawn = worth.ravel()[places] * (1 + self._random.random_sample(len(places)) / 2)
        best = numpy.resize(places[numpy.argsort(-drawn, kind="stable")[:tries]], tries)
        return numpy.array(numpy.unravel_index(best, worth.shape))


def _has_an_api(names: Collection[str], apis: Collection[str]) -> bool:
    is_for_either = any(CHOICES[name].api == EITHER for name in names)
    return not is_for_either or Program(frozenset(names)).api(apis) != EITHER
