"""What is known about each mechanical change: how far the cases have got, and why none should catch it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import tomlkit
from tomlkit.exceptions import TOMLKitError

from fsdp_conformance.report.files import MEBIBYTE, read_json, read_text, write_json
from fsdp_conformance.spec.errors import SetupError

_Reasons = dict[Literal["equivalent", "unspecified"], dict[str, Annotated[str, msgspec.Meta(pattern=r"\S")]]]


def explanations(file: Path) -> dict[str, tuple[str, str]]:
    """For each change that no case should catch, its outcome and the reason."""
    try:
        tables = msgspec.convert(
            tomlkit.parse(read_text(file, "a file of reasons", MEBIBYTE)).unwrap(), _Reasons
        )
    except (TOMLKitError, msgspec.ValidationError) as error:
        remedy = 'Write NAME = "reason" under [equivalent] or [unspecified].'
        raise SetupError(f"{file}: {error}. {remedy}") from None
    return {name: (outcome, why) for outcome, table in tables.items() for name, why in table.items()}


@dataclass
class Pursuit:
    """How far the suites have got with one change."""

    caught_by: str = ""
    passed: list[str] = field(default_factory=list)
    #: Those of them that it has passed only beside other changes, which may have hidden it.
    shared: list[str] = field(default_factory=list)

    def outcome(self, case_ids: Iterable[str], explained: str = "") -> str:
        """A reason counts only once the change has passed all its cases. A survivor has passed them alone."""
        if self.caught_by:
            return "caught"
        if not set(case_ids) <= set(self.passed):
            return "undecided"
        return explained or ("undecided" if self.shared else "survived")


@dataclass
class _State:
    format: Literal[1]
    attempts: dict[str, Pursuit]


def load_attempts(path: Path) -> dict[str, Pursuit]:
    if not path.exists():
        return {}
    return read_json(path, _State, "the state of a mutation run", "Delete it to start anew.").attempts


def save_attempts(path: Path, attempts: dict[str, Pursuit]) -> None:
    write_json(path, _State(1, attempts))
