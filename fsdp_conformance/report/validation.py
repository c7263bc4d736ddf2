"""Telling a report that this release can read from any other JSON."""

from collections import Counter
from typing import Any

from msgspec import ValidationError

from fsdp_conformance.report.encoding import from_json
from fsdp_conformance.report.results import SCHEMA_VERSION, Report
from fsdp_conformance.report.text import one_line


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
        raise BadReport(f"not a valid report: {one_line(str(error))}.") from None
    except (OverflowError, UnicodeError) as error:
        raise BadReport(f"not a valid report: {error}.") from None
    for part in ("cases", "clauses"):
        for name, times in Counter(item["id"] for item in data[part]).items():
            if times > 1:
                raise BadReport(f"not a valid report: {one_line(name)} is in {part} {times} times.")
    return report
