"""Telling a report that this release can read from any other JSON."""

import json
from collections import Counter
from functools import cache
from importlib.resources import files
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from fsdp_conformance.errors import nearest
from fsdp_conformance.report.model import SCHEMA_VERSION
from fsdp_conformance.report.text import one_line


def schema_text() -> str:
    """The JSON Schema of `report.json`."""
    return files("fsdp_conformance.report").joinpath("report.schema.json").read_text(encoding="utf-8")


def find_defect(data: Any) -> str | None:
    """Why `data` is not a readable report, or None if it is one."""
    if not isinstance(data, dict) or "schema" not in data:
        return 'not an fsdp-conformance report: it has no "schema" number. Give the report.json of a run.'
    if isinstance(data["schema"], int | float) and data["schema"] > SCHEMA_VERSION:
        return (
            f"schema {data['schema']} is newer than this release reads ({SCHEMA_VERSION}). "
            "Upgrade fsdp-conformance."
        )
    error = next(_validator().iter_errors(data), None)
    defect = _describe(error) if error else _inconsistency(data)
    return f"not a valid report: {defect}" if defect else None


@cache
def _validator() -> Draft202012Validator:
    return Draft202012Validator(json.loads(schema_text()))


def _describe(error: ValidationError) -> str:
    place = one_line(error.json_path).removeprefix("$").removeprefix(".") or "the top level"
    wanted: Any = error.validator_value
    if error.validator == "required":
        return f"in {place}, {error.message}."
    found = f"{place} is {one_line(json.dumps(error.instance), 60)}"
    if error.validator == "enum":
        return f"{found}. {nearest(one_line(str(error.instance)), wanted)}"
    if error.validator == "const":
        return f"{found}, but must be {wanted}."
    if error.validator == "type":
        return f"{found}, but must be of type {wanted if isinstance(wanted, str) else ' or '.join(wanted)}."
    return f"{found}, which the schema does not allow."


def _inconsistency(data: dict[str, Any]) -> str | None:
    for part in ("cases", "clauses"):
        for name, times in Counter(item["id"] for item in data[part]).items():
            if times > 1:
                return f"{one_line(name)} is in {part} {times} times."
    return None
