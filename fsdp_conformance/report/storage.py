"""The report folder: reading `report.json`, and writing it with its renderings."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import ValidationError

from fsdp_conformance.report.encoding import from_json, to_json
from fsdp_conformance.report.files import MEBIBYTE, read_text, write_text
from fsdp_conformance.report.folder import PREVIOUS
from fsdp_conformance.report.render.html import render_html
from fsdp_conformance.report.render.junit import render_junit
from fsdp_conformance.report.render.markdown import render_summary
from fsdp_conformance.report.results import SCHEMA_VERSION, Report
from fsdp_conformance.report.text import one_line
from fsdp_conformance.spec.errors import SetupError

REPORT_NAME = "report.json"
MAX_REPORT_BYTES = 256 * MEBIBYTE
RENDERINGS: dict[str, Callable[[Report], str]] = {
    "report.html": render_html,
    "junit.xml": render_junit,
    "summary.md": render_summary,
}


def read_report(path: str | Path) -> Report:
    """The report in the file `path`, or in the report folder `path`."""
    path = Path(path)
    if path.is_dir():
        path /= REPORT_NAME
        if not path.exists():
            earlier = path.with_name(PREVIOUS)
            hint = f" An earlier run's reports are in {earlier}." if (earlier / REPORT_NAME).exists() else ""
            raise SetupError(
                f"{path}: no such file. Was the run killed, did it fail to start, or was it given another "
                f"--fsdp-report?{hint}"
            )
    text = read_text(path, "a report", MAX_REPORT_BYTES)
    try:
        return _checked(json.loads(text, parse_constant=_refuse_constant), path)
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}: {_syntax_problem(error)}") from None
    except (ValidationError, ValueError, OverflowError, RecursionError) as error:
        raise SetupError(f"{path}: not a valid report: {one_line(str(error))}.") from None


def write_reports(report: Report, folder: str | Path) -> None:
    """Write `report.json` first, since the rest can be made again from it. Each file appears whole."""
    data = {"schema": report.schema} | to_json(report)
    write_text(Path(folder) / REPORT_NAME, json.dumps(data, indent=1, allow_nan=False) + "\n")
    stored = from_json(Report, data)
    for name, render in RENDERINGS.items():
        write_text(Path(folder) / name, render(stored))


def _checked(data: Any, path: Path) -> Report:
    if not isinstance(data, dict) or "schema" not in data:
        raise SetupError(
            f'{path}: not an fsdp-conformance report: it has no "schema" number. '
            "Give the report.json of a run."
        )
    if isinstance(data["schema"], int | float) and data["schema"] > SCHEMA_VERSION:
        raise SetupError(
            f"{path}: schema {data['schema']} is newer than this release reads ({SCHEMA_VERSION}). "
            "Upgrade fsdp-conformance."
        )
    report = from_json(Report, data)
    for part in ("cases", "clauses"):
        for name, times in Counter(item["id"] for item in data[part]).items():
            if times > 1:
                raise ValueError(f"{one_line(name, 150)} is in {part} {times} times")
    return report


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} must be written in quotes")


def _syntax_problem(error: json.JSONDecodeError) -> str:
    text = error.doc.strip()
    if not text:
        return "the file is empty. Run the suites again."
    if not text.startswith("{"):
        return f"not an fsdp-conformance report: it starts with {text[:20]!r}. Give the report.json of a run."
    if not error.doc[error.pos :].strip() or error.msg.startswith("Unterminated") or "}" not in text[-80:]:
        return f"the report is truncated at line {error.lineno}. Copy it again, or run the suites again."
    return f"not valid JSON, damaged or truncated at line {error.lineno}, column {error.colno}: {error.msg}."
