"""What the script would have done to the user's files."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fsdp_conformance.report.text import abridge
from fsdp_conformance.sandbox.view import FileChange, is_within
from fsdp_conformance.spec.errors import SetupError

_LISTED = 6


@dataclass(frozen=True)
class Written:
    new: tuple[FileChange, ...] = ()
    overwritten: tuple[FileChange, ...] = ()
    removed: tuple[FileChange, ...] = ()

    @classmethod
    def among(cls, changes: Iterable[FileChange], caches: list[Path]) -> "Written":
        """Leaves out caches and temporary files."""
        hidden = [each for each in Path.home().glob(".*") if not is_within(Path.cwd(), each)]
        temporary = Path(tempfile.gettempdir()).resolve()

        def matters(path: Path) -> bool:
            is_temporary = path.parent == temporary or any(
                part.startswith(("tmp", "pymp-", "torchelastic_", "torchinductor_"))
                for part in (path.relative_to(temporary).parts[:1] if is_within(path, temporary) else ())
            )
            is_noise = "__pycache__" in path.parts or any(
                is_within(path, each) for each in (*caches, *hidden)
            )
            return not is_noise and (is_within(path, Path.cwd()) or not is_temporary)

        own = sorted((change for change in changes if matters(change.path)), key=lambda change: change.path)
        return cls(
            tuple(each for each in own if each.content and not os.path.lexists(each.path)),
            tuple(each for each in own if each.content and os.path.lexists(each.path)),
            tuple(each for each in own if not each.content),
        )

    def describe(self) -> str:
        deeds = {"removed": self.removed, "overwritten": self.overwritten, "written": self.new}
        return "; ".join(
            f"{deed} {', '.join(abridge([_name(each.path) for each in changes], _LISTED))}"
            for deed, changes in deeds.items()
            if changes
        )

    def copy_to(self, folder: Path) -> None:
        """What lies outside the current folder goes below `outside`."""
        for change in (*self.new, *self.overwritten):
            assert change.content is not None
            name = _name(change.path)
            copy = folder / (f"outside{name}" if os.path.isabs(name) else name)
            try:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(change.content, copy, follow_symlinks=False)
            except OSError as error:
                raise SetupError(f"--keep-files: cannot write {copy}: {error.strerror}.") from None


def _name(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if is_within(path, Path.cwd()) else path)
