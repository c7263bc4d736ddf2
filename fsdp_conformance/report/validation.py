"""Telling a report that this release can read from any other JSON."""

import json
import re
from collections import Counter
from typing import Any

from msgspec import ValidationError

from fsdp_conformance.errors import nearest
from fsdp_conformance.report.encoding import from_json
from fsdp_conformance.report.text import one_line
from fsdp_conformance.results import SCHEMA_VERSION, Report
from fsdp_conformance.spec.clause import Level
from fsdp_conformance.spec.verdicts import Verdict

_JSON_TYPES = {"int": "integer", "float": "number", "str": "string", "bool": "boolean"}


class BadReport(Exception):
    """The message says what is wrong, and where."""


def checked_report(data: Any) -> Report:
    if not isinstance(data, dict) or "schema" not in data:
        raise BadReport(
            'not an fsdp-conformance report: it has no "schema" number. Give the report.json of a run.'
        )
    if isinstance(data["schema"], int | float) and data["schema"] > SCHEMA_VERSION:
        raise BadReport(
            f"schema {data['schema']} is newer than this release reads ({SCHEMA_VERSION}). "
            "Upgrade fsdp-conformance."
        )
    try:
        report = from_json(Report, data)
    except ValidationError as error:
        raise BadReport(f"not a valid report: {_describe(error, data)}") from None
    except (OverflowError, UnicodeError) as error:
        raise BadReport(f"not a valid report: {error}.") from None
    for part in ("cases", "clauses"):
        for name, times in Counter(item["id"] for item in data[part]).items():
            if times > 1:
                raise BadReport(f"not a valid report: {one_line(name)} is in {part} {times} times.")
    return report


def _describe(error: ValidationError, data: Any) -> str:
    """In JSON's words rather than Python's, with the value that is there."""
    problem, _, path = str(error).partition(" - at `$")
    place = one_line(path.strip(".`")) or "the top level"
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return f"in {place}, {missing[1]!r} is a required property."
    if "[...]" in place:  # msgspec does not say which entry of a mapping
        return f"in {place}: {one_line(problem)}."
    for step in re.findall(r"\w+", place):
        data = data[int(step) if step.isdecimal() else step]
    found = f"{place} is {one_line(json.dumps(data), 60)}"
    if problem.startswith("Invalid enum value"):
        choices = Level if place.endswith("level") else Verdict
        return f"{found}. {nearest(one_line(str(data)), map(str, choices))}"
    if wanted := re.fullmatch(r"Expected `([^`]*)`(, got .*)?", problem):
        types = " or ".join(_JSON_TYPES.get(name, name) for name in wanted[1].split(" | "))
        return f"{found}, but must be of type {types}."
    return f"{found}, which the schema does not allow."
