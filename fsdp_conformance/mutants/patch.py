"""Small edits to the text of an engine, which itself carries no fault switches.

A patch is a few hunks. `@ file.py` chooses the file, `-` lines give the text to find, and `+` lines the
text that takes its place::

    @ core/reduce.py
    - flags.fill_(1)
    + flags.fill_(0)

The text must occur exactly once; spaces and line breaks in it do not matter. Lines after the first that
are put in are indented like the line on which the found text starts.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from fsdp_conformance.imports.locations import ENGINE
from fsdp_conformance.spec.errors import SetupError


def engine_file(name: str) -> Path:
    """A file of `reference_impl`, or its adapter, which goes by the name `adapter.py`."""
    if name == "adapter.py":
        return Path(__file__).parent.parent / "adapters" / "bundled" / "reference.py"
    return ENGINE / name


@dataclass
class _Hunk:
    file: str
    old: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)

    def apply(self, source: str) -> str:
        pattern = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", " ".join(self.old))))
        matches = list(re.finditer(pattern, source))
        if len(matches) != 1:
            raise SetupError(
                f"A patch needs {' '.join(self.old)!r} once in {self.file}, where it occurs "
                f"{len(matches)} times. Bring the patch up to date with the engine."
            )
        start, end = matches[0].span()
        line = source[source.rfind("\n", 0, start) + 1 : end]
        indent = line[: len(line) - len(line.lstrip())]
        return source[:start] + f"\n{indent}".join(self.new) + source[end:]


@dataclass(frozen=True)
class Patch:
    text: str

    def apply(self, locate: Callable[[str], Path] = engine_file) -> dict[str, str]:
        """The new source of each file that the patch touches."""
        sources: dict[str, str] = {}
        for hunk in self._hunks():
            source = sources.get(hunk.file) or locate(hunk.file).read_text(encoding="utf-8")
            sources[hunk.file] = hunk.apply(source)
        return sources

    def _hunks(self) -> list[_Hunk]:
        hunks: list[_Hunk] = []
        for line in self.text.strip().splitlines():
            sign, text = line[:1], line[2:]
            if sign == "@":
                hunks.append(_Hunk(text.strip()))
            elif sign == "-" and hunks:
                if hunks[-1].new:
                    hunks.append(_Hunk(hunks[-1].file))
                hunks[-1].old.append(text)
            elif sign == "+" and hunks:
                hunks[-1].new.append(text)
            else:
                raise SetupError(f"A patch starts with '@ file.py' and goes on with '-' and '+': {line!r}")
        return hunks
