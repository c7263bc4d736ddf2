"""Keeps the reports of an earlier run from passing for those of a run that failed, without losing them."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

from fsdp_conformance.spec.errors import SetupError

DEFAULT_FOLDER = Path("reports", "latest")
PREVIOUS = "previous"
#: The one that the gate reads comes first.
FILES = ("report.json", "report.html", "junit.xml", "summary.md")


def set_aside(folder: Path) -> bool:
    """Move the reports in `folder` into its `previous`. Returns whether `put_back` could undo that."""
    previous = folder / PREVIOUS
    present = [name for name in FILES if (folder / name).is_file()]
    if not present:
        return False
    if (previous / FILES[0]).exists() and not _has_finished(folder / FILES[0]):
        previous = previous / "unfinished"  # one failure after another must not push out the last whole run
    previous.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        with suppress(FileNotFoundError):
            (folder / name).replace(previous / name)
    return previous.name == PREVIOUS


def put_back(folder: Path) -> None:
    if not (folder / FILES[0]).exists():
        for name in reversed(FILES):
            with suppress(FileNotFoundError):
                (folder / PREVIOUS / name).replace(folder / name)


def prepare_folder(folder: str | Path) -> None:
    """Make sure that `folder` can be written, and that it holds no verdicts of an earlier run."""
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        set_aside(folder)
    except OSError as error:
        cause = "it is a file, not a folder" if folder.is_file() else error.strerror
        raise SetupError(f"{folder}: cannot write reports there: {cause}. Choose another folder.") from None


def _has_finished(report: Path) -> bool:
    try:
        return not json.loads(report.read_bytes())["run"].get("interrupted")
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
