"""The generated programs of one run, dealt out to the cases of the `combinations` suite."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from fsdp_conformance.programs.covering import APIS, Covering, covering, triples
from fsdp_conformance.programs.factors import CHOICES
from fsdp_conformance.programs.own_model import adapted
from fsdp_conformance.programs.program import Pair, Program
from fsdp_conformance.spec.features import Feature


@dataclass(frozen=True)
class Offer:
    """What an implementation claims and its machine has. By default, everything."""

    features: frozenset[str] = frozenset(map(str, Feature))
    has_device: bool = True
    world_sizes: Collection[int] | None = None
    #: It is part of PyTorch, and so answers for PyTorch's state-dict helpers too.
    owns_tools: bool = False

    def admitted(self, program: Program) -> Program:
        return program.admitted(self.features, self.has_device, self.world_sizes)


class Rows:
    """`given` has the choices that every program makes. Rows are numbered from 1."""

    def __init__(self, offer: Offer, given: Program, for_own_model: bool) -> None:
        self.offer, self._given, self._for_own_model = offer, given, for_own_model
        self._covering: Covering = covering(
            frozenset(name for name in CHOICES if name in self.fitted(Program(frozenset({name}))).choices)
            - given.choices,
            APIS & offer.features,
            offer.owns_tools,
        )

    @property
    def are_unrestricted(self) -> bool:
        """By the user's own model or choices."""
        return not (self._given.choices or self._for_own_model)

    @property
    def all(self) -> tuple[Program, ...]:
        return self._covering.rows

    @property
    def choices(self) -> frozenset[str]:
        """Those that the rows are made of."""
        return self._covering.choices

    def wanted(self, program: Program) -> Program:
        return adapted(program, self._given, self._for_own_model)

    def fitted(self, program: Program) -> Program:
        return self.offer.admitted(self.wanted(program))

    def strength(self, number: int) -> int | None:
        """The lowest that runs this row; `None` if there are fewer rows."""
        if number > len(self._covering.rows):
            return None
        return 1 if number <= self._covering.first_rows else 2

    def programs(self, number: int) -> list[tuple[Program, set[Pair]]]:
        """Those of one case, each with the pairs that it answers for."""
        own = self._share(number)
        return [*zip(self._covering.rows[own], self._covering.duties[own], strict=True)]

    def triples(self, number: int, failing: Collection[Program]) -> tuple[Program, ...]:
        """Those that the case adds at strength 3. One that held any of `failing` would judge nothing."""
        return triples(self._covering, frozenset(failing))[self._share(number)]

    def _share(self, number: int) -> slice:
        return slice(number - 1, None, min(len(stored_programs()), len(self._covering.rows)) or 1)


@cache
def stored_programs() -> tuple[Program, ...]:
    """The programs of the `combinations` suite for an implementation that claims everything."""
    rows = Rows(Offer(), Program(), for_own_model=False).all
    return tuple(Program(row.choices, 0, f"row_{number}") for number, row in enumerate(rows, start=1))
