"""One rule of the spec."""

from dataclasses import dataclass
from enum import Enum

from fsdp_conformance.spec.features import CORE, Feature


class Level(str, Enum):
    """Missing a MUST fails, and missing a SHOULD warns. CORRECT-OR-REFUSED also accepts a refusal."""

    MUST = "MUST"
    CORRECT_OR_REFUSED = "CORRECT-OR-REFUSED"
    SHOULD = "SHOULD"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Clause:
    """A rule with a stable id. Pass it to `conforms`.

    Args:
        id: The name in reports and expectation files, such as "acme.local-numel".
        text: What the implementation must do.
        reason: What goes wrong otherwise.
        level: What it means to miss the rule.
        feature: The profile that it belongs to. Without one it belongs to `core`.
    """

    id: str
    text: str
    reason: str
    level: Level = Level.MUST
    feature: Feature | None = None

    @property
    def profile(self) -> str:
        return CORE if self.feature is None else self.feature.value
