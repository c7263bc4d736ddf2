"""One rule of the spec."""

from dataclasses import dataclass
from enum import Enum

from fsdp_conformance.spec.features import CORE, Feature


class Level(str, Enum):
    MUST = "MUST"
    CORRECT_OR_REFUSED = "CORRECT-OR-REFUSED"
    SHOULD = "SHOULD"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Clause:
    """A rule with a stable id. Without a `feature` it belongs to the `core` profile."""

    id: str
    text: str
    reason: str
    level: Level = Level.MUST
    feature: Feature | None = None

    @property
    def profile(self) -> str:
        return CORE if self.feature is None else self.feature.value
