"""A program as data: the choices in which it differs from the simplest training run."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import combinations

from fsdp_conformance.adapters.namespace import torch_has
from fsdp_conformance.programs.factors import CHOICES, EITHER, FULLY_SHARD, LACKING, WRAPPER, Choice
from fsdp_conformance.spec.errors import SetupError, nearest
from fsdp_conformance.spec.features import Feature

API_FEATURES = {FULLY_SHARD: Feature.FSDP2_API, WRAPPER: Feature.FSDP1_API}
_WORLD_SIZES = {"": 2, "one": 1, "three": 3, "replicas": 2}
_NEED_A_DEVICE = ("offload=on", "stream=side", "prefetch=event", "edit=move")
#: Not a factor: a number that picks other sizes for the model. The fuzzer draws it.
SIZES = "sizes"

Pair = tuple[str, ...]


@dataclass(frozen=True)
class Program:
    """A generated model and training loop. `Program.parse("route=twice mesh=four")` makes one.

    Args:
        choices: Words of the form `factor=value`. A factor that is not named keeps its default.
        sizes: Another number gives the model other sizes.
    """

    choices: frozenset[str] = frozenset()
    sizes: int = 0
    name: str = field(default="program", compare=False)

    @property
    def __name__(self) -> str:
        """What `grid` calls its case."""
        return self.name

    @classmethod
    def parse(cls, text: str, name: str = "program") -> "Program":
        words = text.lower().replace(",", " ").split()
        numbers = [word.partition("=")[2] for word in words if word.startswith(f"{SIZES}=")]
        if not all(number.isdecimal() for number in numbers):
            raise SetupError(f"{SIZES} takes a whole number, as in {SIZES}=3.")
        choices = frozenset(word for word in words if not word.startswith(f"{SIZES}="))
        for word in sorted(choices - CHOICES.keys()):
            raise SetupError(f"A program has no choice {word!r}. {nearest(word, CHOICES)}")
        for one, other in combinations(sorted(choices), 2):
            if not compatible(one, other, owns_tools=True):
                raise SetupError(f"{one} and {other} do not go together. Leave one of them out.")
        return cls(choices, int(numbers[-1]) if numbers else 0, name)

    def __str__(self) -> str:
        return " ".join(self.words)

    @property
    def words(self) -> list[str]:
        return sorted(self.choices) + [f"{SIZES}={self.sizes}"] * bool(self.sizes)

    def __getitem__(self, factor: str) -> str:
        """Its value for that factor; empty for the default."""
        return self._values.get(factor, "")

    @cached_property
    def _values(self) -> dict[str, str]:
        implied = [name for choice in self for name in choice.implies]
        return {CHOICES[name].factor: CHOICES[name].value for name in (*implied, *self.choices)}

    def __iter__(self) -> Iterator[Choice]:
        return (CHOICES[name] for name in sorted(self.choices))

    @cached_property
    def spelled_out(self) -> frozenset[str]:
        """Its choices with all that they imply, the API among them."""
        apis = {f"api={choice.api}" for choice in self if choice.api in API_FEATURES}
        return frozenset({f"{factor}={value}" for factor, value in self._values.items()} | apis)

    def keeping(self, choices: Iterable[str]) -> "Program":
        return Program(frozenset(choices), self.sizes)

    @property
    def world_size(self) -> int:
        return _WORLD_SIZES.get(self["mesh"], 4)

    def api(self, features: Collection[str]) -> str:
        """The API that it is run through; empty for the implementation's adapter."""
        named = {choice.api for choice in self} - {""}
        if named == {EITHER}:
            return next((api for api in API_FEATURES if _offers(api, self, features)), EITHER)
        return min(named - {EITHER}, default="")

    @property
    def refusable(self) -> frozenset[str]:
        """Its choices that the spec lets an engine refuse."""
        present = {"always", *self._values, *self.spelled_out}
        return frozenset(choice.name for choice in self if choice.refusable & present)

    def admitted(
        self, features: Collection[str], has_device: bool, world_sizes: Collection[int] | None
    ) -> "Program":
        """Without what the implementation does not claim, and what this device or PyTorch lacks."""

        def is_admitted(choice: Choice) -> bool:
            alone = Program(frozenset({choice.name}))
            api = alone.api(features)
            return (
                all(feature in features for feature in choice.needs)
                and (not api or API_FEATURES.get(api, "") in features)
                and (has_device or choice.name not in _NEED_A_DEVICE)
                and (world_sizes is None or not alone["mesh"] or alone.world_size in world_sizes)
                and (not choice.since or torch_has(choice.since))
            )

        program = self.keeping(choice.name for choice in self if is_admitted(choice))
        if program.api(features) == EITHER:
            return program.keeping(choice.name for choice in program if not choice.api)
        return program


def pairs_of(program: Program) -> set[Pair]:
    return set(combinations(sorted(program.choices), 2))


def _offers(api: str, program: Program, features: Collection[str]) -> bool:
    return API_FEATURES[api] in features and not any(LACKING[api].intersection(c.needs) for c in program)


@cache
def compatible(first: str, second: str, owns_tools: bool = False) -> bool:
    """`owns_tools`: for an engine of PyTorch's, which answers for PyTorch's tools too."""
    one, other = CHOICES[first], CHOICES[second]
    if one.factor == other.factor or {one.api, other.api} == {FULLY_SHARD, WRAPPER}:
        return False
    ones, others = (
        [choice, *(CHOICES[name] for name in choice.implies if CHOICES[name].factor != rival.factor)]
        for choice, rival in ((one, other), (other, one))
    )
    return not any(_excludes(a, b, owns_tools) or _excludes(b, a, owns_tools) for a in ones for b in others)


def _excludes(one: Choice, other: Choice, owns_tools: bool) -> bool:
    names = {other.factor, other.name, f"api={FULLY_SHARD if other.api == EITHER else other.api}"}
    meets_tools = owns_tools or (one.tools_fixed_by and torch_has(one.tools_fixed_by))
    against = one.against if meets_tools else one.against | one.fails_in_tools
    return bool(against & names or LACKING.get(one.api, set()).intersection(other.needs))
