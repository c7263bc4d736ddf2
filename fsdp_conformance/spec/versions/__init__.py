"""The versions of the spec. `N.txt` lists what version N had; whatever no file lists is of the newest."""

from functools import cache
from pathlib import Path

NEWEST = 2


def in_version(version: int, name: str) -> bool:
    """Whether that version had the feature, clause or case with this name."""
    return version >= NEWEST or name in _names(f"{version}.txt")


def retired() -> frozenset[str]:
    """The ids of the clauses and cases that a release had, and that are in no version any more."""
    return _names("retired.txt")


@cache
def _names(file: str) -> frozenset[str]:
    return frozenset(Path(__file__).with_name(file).read_text(encoding="utf-8").split())
