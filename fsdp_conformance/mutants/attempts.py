"""What is known about each mechanical change: how far the cases have got, and why none should catch it."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from fsdp_conformance.report.files import read_text, write_text
from fsdp_conformance.spec.errors import SetupError

_STATE_FORMAT = 1
_EXPLAINED = ("equivalent", "unspecified")


def explanations(file: Path) -> dict[str, tuple[str, str]]:
    """For each change that no case should catch, its outcome and the reason."""
    try:
        tables = tomlkit.parse(read_text(file, "file of reasons", 1 << 20)).unwrap()
    except TOMLKitError as error:
        raise SetupError(f"{file} is not TOML: {error}") from None
    for outcome, table in tables.items():
        is_table = isinstance(table, dict) and all(isinstance(w, str) and w.strip() for w in table.values())
        if outcome not in _EXPLAINED or not is_table:
            raise SetupError(
                f'{file}, at {outcome!r}: write NAME = "reason" under [equivalent] or [unspecified].'
            )
    return {name: (outcome, why) for outcome, table in tables.items() for name, why in table.items()}


@dataclass
class Pursuit:
    """How far the suites have got with one change."""

    caught_by: str = ""
    passed: list[str] = field(default_factory=list)

    def outcome(self, case_ids: Iterable[str], explained: str = "") -> str:
        """A reason counts only once the change has passed all its cases."""
        if self.caught_by:
            return "caught"
        return (explained or "survived") if set(case_ids) <= set(self.passed) else "undecided"


def load_attempts(path: Path) -> dict[str, Pursuit]:
    if not path.exists():
        return {}
    try:
        state = json.loads(read_text(path, "state file", 1 << 28))
        if state["format"] != _STATE_FORMAT:
            raise ValueError(f"its format is {state['format']}, not {_STATE_FORMAT}")
        return {name: Pursuit(**fields) for name, fields in state["attempts"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(
            f"{path} is not the state of a mutation run ({error}). Delete it to start anew."
        ) from None


def save_attempts(path: Path, attempts: dict[str, Pursuit]) -> None:
    state = {"format": _STATE_FORMAT, "attempts": {name: asdict(a) for name, a in attempts.items()}}
    write_text(path, json.dumps(state))
