"""Parsing an expectations file. Every complaint names its line and, for a typo, the nearest valid word."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomlkit
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from tomlkit.exceptions import TOMLKitError

from fsdp_conformance.errors import SetupError, nearest
from fsdp_conformance.report.expectations.entry import Conditions, Entry, Subject
from fsdp_conformance.report.files import MEBIBYTE, read_text
from fsdp_conformance.report.symptoms import MEANINGS
from fsdp_conformance.report.text import one_line
from fsdp_conformance.spec.features import DTYPES, Feature
from fsdp_conformance.spec.verdicts import Verdict

FORMAT_VERSION = 1
MAX_EXPECTATIONS_BYTES = MEBIBYTE

_ENTRY_KEYS = (
    *("case", "clause", "feature", "cause", "verdict", "reason", "message", "refusal", "symptom"),
    *("device", "backend", "torch", "library", "spec"),
)
_NEVER_EXPECTED = {
    Verdict.ERROR: "it means that the harness or the adapter is at fault. Repair that instead.",
    Verdict.NOT_RUN: "it never fails a run, and the gate always refuses it. Remove it.",
}
_PASTING_HINTS = {
    r"=\s*[\u2018\u201c]": "Use straight quotes.",
    r"(?m)^```": "Remove the Markdown fence.",
    r'(?m)^[^"#\n]*\xa0': "Replace the no-break spaces with plain ones.",
}
_ENTRY_HEADER = re.compile(r"""\s*\[\[\s*["']?expect["']?\s*\]\]""", re.IGNORECASE)
_MULTILINE_STRING = re.compile(r"=\s*(\"\"\"|''').*?\1", re.DOTALL)


def read_source(path: Path) -> str:
    return read_text(path, "an expectations file", MAX_EXPECTATIONS_BYTES)


def _parse_document(source: str, path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(unix_lines(source))
    except (TOMLKitError, RecursionError, ValueError) as error:
        cause = re.sub(r"\.? at line \d+ col \d+$|\.$", "", one_line(str(error)))
        line = _line_of_repeated_key(source) if "already exists" in cause else getattr(error, "line", None)
        place = f"{path}:{line}" if line else str(path)
        hint = next((f" {hint}" for sign, hint in _PASTING_HINTS.items() if re.search(sign, source)), "")
        raise SetupError(f"{place}: not valid TOML: {cause}.{hint}") from None


def _line_of_repeated_key(source: str) -> int | None:
    """tomlkit notices this mistake only at the end of the table."""
    seen: set[str] = set()
    for number, line in enumerate(unix_lines(source).split("\n"), start=1):
        if _ENTRY_HEADER.match(line):
            seen.clear()
        elif key := re.match(r"\s*(\w+)\s*=", line):
            if key[1] in seen:
                return number
            seen.add(key[1])
    return None


def parse_entries(source: str, path: Path) -> tuple[Entry, ...]:
    data = _parse_document(source, path).unwrap()
    # tomlkit keeps no positions, so places come from the text, with its long strings blanked out.
    lines = _MULTILINE_STRING.sub(lambda match: "=" + "\n" * match[0].count("\n"), unix_lines(source))
    numbered = list(enumerate(lines.split("\n"), start=1))
    top = _Table(data, path, numbered)
    _check_format(top)
    top.check_keys(("format", "expect"))
    tables = top.get("expect", [])
    starts = [number - 1 for number, line in numbered if _ENTRY_HEADER.match(line)]
    if not isinstance(tables, list) or len(tables) != len(starts):
        raise top.complaint("expect", "each entry must start with the line [[expect]], in double brackets.")
    spans = [numbered[start:end] for start, end in pairwise([*starts, len(numbered)])]
    return tuple(_entry(_Table(table, path, span)) for table, span in zip(tables, spans, strict=True))


def spelling(table: Mapping[str, Any], key: str) -> str:
    """`key` as `table` spells it: letter case does not matter."""
    return next((name for name in table if name.strip().lower() == key), key)


def unix_lines(source: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", source)


@dataclass
class _Table:
    """A TOML table together with the numbered lines that it came from."""

    data: dict[str, Any]
    path: Path
    lines: list[tuple[int, str]]

    def get(self, key: str, default: Any = None) -> Any:
        return self.data.get(spelling(self.data, key), default)

    def line_of(self, key: str) -> int:
        start = re.compile(rf"""[\s\["']*{re.escape(key)}["'\s]*[=\].]""", re.IGNORECASE)
        return next((number for number, line in self.lines if key and start.match(line)), self.lines[0][0])

    def complaint(self, key: str, message: str) -> SetupError:
        return SetupError(f"{self.path}:{self.line_of(key)}: {message}")

    def check_keys(self, known: Collection[str]) -> None:
        for key in self.data:
            if key.strip().lower() not in known:
                misplaced = key in _ENTRY_KEYS
                remedy = "Put [[expect]] on the line above." if misplaced else nearest(key, known)
                raise self.complaint(key, f"unknown key {one_line(key)!r}. {remedy}")
            if spelling(self.data, key.strip().lower()) != key:
                raise self.complaint(key, f"{key!r} is there twice, in different letter case. Keep one.")

    def strings(self, key: str) -> tuple[str, ...]:
        """The value of `key`, which may be one string or a list of them; empty if the key is absent."""
        value = self.get(key)
        if value is None:
            return ()
        items = value if isinstance(value, list) else [value]
        if not items or not all(isinstance(item, str) and item.strip() for item in items):
            raise self.complaint(key, f"{key} must be a quoted string or a list of them, and not empty.")
        return tuple(item.strip() for item in items)

    def words(self, key: str, known: Collection[str]) -> tuple[str, ...]:
        words = tuple(re.sub(r"[\s_]+", "-", word.lower()) for word in self.strings(key))
        for word in words:
            if word not in known:
                raise self.complaint(key, f"unknown {key} {one_line(word)!r}. {nearest(word, known)}")
        return words


def _check_format(top: _Table) -> None:
    version = top.get("format")
    if version is None:
        raise top.complaint("", f"an expectations file starts with the line: format = {FORMAT_VERSION}")
    if type(version) is not int or version < 1:
        raise top.complaint(
            "format", f"format must be a whole number without quotes, as in: format = {FORMAT_VERSION}"
        )
    if version > FORMAT_VERSION:
        raise top.complaint(
            "format",
            f"format {version} is newer than this release reads ({FORMAT_VERSION}). "
            "Upgrade fsdp-conformance.",
        )


def _entry(table: _Table) -> Entry:
    table.check_keys(_ENTRY_KEYS)
    subjects = [subject for subject in Subject if table.get(subject.value) is not None]
    if len(subjects) != 1:
        raise table.complaint("", "an entry needs exactly one of case, clause and feature, or a cause.")
    (subject,) = subjects
    if subject is Subject.FEATURE:
        names = table.words("feature", [*map(str, Feature), *DTYPES])
    else:
        names = table.strings(subject.value)
    verdicts = _verdicts(table)
    reason = table.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        raise table.complaint("reason", 'an entry needs a reason, as in: reason = "why this is expected"')
    details = table.strings("message"), _refusals(table, verdicts), table.words("symptom", MEANINGS)
    return Entry(subject, names, verdicts, reason.strip(), _conditions(table), table.lines[0][0], *details)


def _refusals(table: _Table, verdicts: tuple[Verdict, ...]) -> tuple[str, ...]:
    refusals = table.strings("refusal")
    if refusals and Verdict.REFUSED not in verdicts:
        raise table.complaint("refusal", 'refusal goes with verdict = "refused". For a failure, use message.')
    if not all(re.match(r"\w+\s*:.*[^\s*]", refusal, re.DOTALL) for refusal in refusals):
        raise table.complaint(
            "refusal", 'a refusal needs a type and a part of the message, as in "ValueError: no scalars".'
        )
    return refusals


def _verdicts(table: _Table) -> tuple[Verdict, ...]:
    verdicts = tuple(map(Verdict, table.words("verdict", [verdict.value for verdict in Verdict])))
    if not verdicts:
        raise table.complaint("", 'an entry needs a verdict, as in: verdict = "fail"')
    for verdict in verdicts:
        if verdict in _NEVER_EXPECTED:
            raise table.complaint("verdict", f"{verdict} cannot be expected: {_NEVER_EXPECTED[verdict]}")
    return verdicts


def _conditions(table: _Table) -> Conditions:
    versions = [
        (key, _specifier(table, key, text)) for key in ("torch", "spec") for text in table.strings(key)
    ]
    versions += [_library(table, text) for text in table.strings("library")]
    return Conditions(
        devices=tuple(name.lower() for name in table.strings("device")),
        backends=tuple(name.lower() for name in table.strings("backend")),
        versions=tuple(versions),
    )


def _library(table: _Table, text: str) -> tuple[str, SpecifierSet]:
    if not text[0].isalpha():
        return "", _specifier(table, "library", text)
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise table.complaint(
            "library", f'{one_line(text)!r} is not a library with versions, such as "deepspeed>=0.16".'
        ) from None
    return canonicalize_name(requirement.name), requirement.specifier


def _specifier(table: _Table, key: str, text: str) -> SpecifierSet:
    try:
        return SpecifierSet(text)
    except InvalidSpecifier:
        raise table.complaint(
            key, f'{one_line(text)!r} is not a version specifier, such as ">=2.12" or "==2.13.*".'
        ) from None
