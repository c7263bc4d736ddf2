"""Programs among which every two, or every three, choices that go together meet at least once.

Libraries for covering arrays fill every factor in every row. These rows are sparse, so that a known fault
spoils few of them. To print those that are missing:

    python -m fsdp_conformance.programs.covering >> fsdp_conformance/programs/rows.txt
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy

from fsdp_conformance.programs.factors import CHOICES
from fsdp_conformance.programs.program import Program, compatible

MOST_CHOICES = 24
#: strength -> how many rows are tried for each that is kept
_TRIES = {2: 100, 3: 1}
_NAMES = list(CHOICES)
#: By how much a choice, or any of a factor, slows a program. They multiply, so rows spread them.
_COSTS = {
    "mesh": 2.5,
    "mesh=one": 1.0,
    "mesh=replicas": 1.0,
    "mesh=three": 1.7,
    "mesh=subgroups": 2.0,
    "microbatches": 1.8,
    "microbatches=mixed": 2.5,
    "passes": 1.5,
    "passes=staggered": 2.0,
    "passes=method": 1.0,
    "route=twice": 1.4,
    "recompute": 1.2,
    "units=every": 1.8,
    "units=nested": 1.2,
    "units=inner": 1.2,
    "zero=discard": 1.2,
}


def _cost(row: list[int]) -> float:
    chosen = [CHOICES[_NAMES[index]] for index in row]
    names = {CHOICES[name].factor: name for choice in chosen for name in choice.implies}
    names |= {choice.factor: choice.name for choice in chosen}
    return math.prod(_COSTS.get(name, _COSTS.get(factor, 1.0)) for factor, name in names.items())


_ALONE = numpy.array([_cost([index]) for index in range(len(_NAMES))])


@cache
def stored_programs() -> tuple[Program, ...]:
    lines = Path(__file__).with_name("rows.txt").read_text(encoding="utf-8").splitlines()
    return tuple(Program.parse(line, f"row_{number}") for number, line in enumerate(lines, start=1))


@cache
def triples(seed: int) -> tuple[Program, ...]:
    """What the stored programs need beside them to cover all triples."""
    return tuple(cover(3, stored_programs(), seed))


@cache
def _compatibility() -> numpy.ndarray:
    return numpy.array([[compatible(one, other) for other in _NAMES] for one in _NAMES])


def pair_count() -> int:
    return int(_compatibility().sum()) // 2


@cache
def one_of_each() -> tuple[Program, ...]:
    """A few of the stored programs, which between them make every choice."""
    missing = set().union(*(program.choices for program in stored_programs()))
    chosen = []
    while missing:
        chosen.append(max(stored_programs(), key=lambda p: len(p.choices & missing) / (2 + p.world_size)))
        missing -= chosen[-1].choices
    return tuple(chosen)


def is_only_for_pairs(program: Program | None) -> bool:
    return program in stored_programs() and program not in one_of_each()


def cover(strength: int, given: Iterable[Program], seed: int = 0) -> Iterator[Program]:
    """Greedy: each starts from a tuple that is still open, and takes the choice that closes the most."""
    fits, random = _compatibility(), numpy.random.default_rng(seed)
    is_open = fits.copy() if strength == 2 else fits[:, :, None] & fits[:, None, :] & fits[None, :, :]
    for program in given:
        is_open[numpy.ix_(*[[_NAMES.index(name) for name in program.choices]] * strength)] = False
    while is_open.any():
        starts = random.choice(numpy.argwhere(is_open), _TRIES[strength])
        rows = [_grow([int(index) for index in start], is_open, random) for start in starts]
        row = max(rows, key=lambda row: is_open[numpy.ix_(*[row] * strength)].sum() / _cost(row))
        is_open[numpy.ix_(*[row] * strength)] = False
        yield Program(frozenset(_NAMES[index] for index in row))


def _grow(row: list[int], is_open: numpy.ndarray, random: numpy.random.Generator) -> list[int]:
    demand = is_open.reshape(len(_NAMES), -1).mean(1)
    while len(row) < MOST_CHOICES:
        closed = is_open[numpy.ix_(*[row] * (is_open.ndim - 1))].reshape(-1, len(_NAMES)).sum(0)
        closed[~_compatibility()[row].all(0)] = 0
        if not closed.any():
            break
        score = closed / _ALONE**4 + 4 * demand + random.random(len(_NAMES)) / 2
        best = int(numpy.where(closed, score, 0).argmax())
        so_far = is_open[numpy.ix_(*[row] * is_open.ndim)].sum() / is_open.ndim
        if (so_far + closed[best]) / _cost([*row, best]) < so_far / _cost(row):
            break
        row.append(best)
    return row


if __name__ == "__main__":
    for missing in cover(2, stored_programs()):
        print(missing)
