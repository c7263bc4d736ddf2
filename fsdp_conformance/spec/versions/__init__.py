"""The versions of the spec. `N.txt` lists what version N had; whatever no file lists is of the newest."""

from functools import cache
from pathlib import Path

NEWEST = 2


def in_version(version: int, name: str) -> bool:
    """Whether that version had the feature, clause or case with this name."""
    return version >= NEWEST or name in _names(version)


@cache
def _names(version: int) -> frozenset[str]:
    return frozenset(Path(__file__).with_name(f"{version}.txt").read_text(encoding="utf-8").split())
