"""What one run sees of the file system. The base class shows the real one."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FileChange:
    #: Where it would have happened.
    path: Path
    #: What the run left there, in the scratch folder; `None` if it removed the path.
    content: Path | None


class View:
    """Args:
    folder: The run's own part of the scratch folder.
    shared: A folder that the run writes to for real.
    """

    description = "in place: the script reads and writes your real files"
    #: Whether a guard has to rule on each call that changes a file.
    needs_file_guard = False

    def __init__(self, folder: Path, shared: Path) -> None:
        self.folder, self.shared = folder, shared

    def prepare(self) -> None:
        """In the process that then forks the one that enters."""

    def enter(self, *, is_guarded: bool) -> None:
        """For this process and all that it starts. Raises `Unavailable`."""

    def translate(self, word: str) -> str:
        """An argument, with the path in it spelt as the run has to spell it."""
        return word

    def translate_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return dict(variables)

    def untranslate(self, text: str) -> str:
        return text

    def admits(self, path: str, *, follows_link: bool, keeps_content: bool) -> bool:
        """Whether the run may change `path`."""
        return True

    def changes(self) -> Iterator[FileChange]:
        """After the run."""
        return iter(())

    def clean_up(self) -> None:
        """Removes what the run has left outside the scratch folder."""


def is_within(path: str | Path, folder: str | Path) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def is_untouched_copy(copy: Path, original: Path) -> bool:
    try:
        return copy.lstat().st_mtime_ns == original.lstat().st_mtime_ns
    except OSError:
        return False


def entries_of(folder: str | Path) -> list[os.DirEntry[str]]:
    """None if it cannot be read."""
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
