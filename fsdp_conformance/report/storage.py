"""The report folder: reading `report.json`, and writing it with its renderings."""

import json
import tempfile
from pathlib import Path

from fsdp_conformance.errors import SetupError
from fsdp_conformance.report.encoding import case_from_json, report_from_json, run_from_json, to_json
from fsdp_conformance.report.files import MEBIBYTE, read_text, write_text
from fsdp_conformance.report.model import Report

__all__ = ["case_from_json", "prepare_folder", "read_report", "run_from_json", "to_json", "write_reports"]

REPORT_NAME = "report.json"
MAX_REPORT_BYTES = 256 * MEBIBYTE


def read_report(path: str | Path) -> Report:
    return report_from_json(json.loads(read_text(Path(path), "a report", MAX_REPORT_BYTES)))


def prepare_folder(folder: str | Path) -> None:
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        (folder / REPORT_NAME).unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"{folder}: cannot write reports there: {error.strerror}.") from None


def write_reports(report: Report, folder: str | Path) -> None:
    write_text(Path(folder) / REPORT_NAME, json.dumps({"schema": report.schema} | to_json(report), indent=1))
