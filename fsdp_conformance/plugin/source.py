"""A digest of an implementation's source, which tells the parts of one job from runs of two trees."""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from fsdp_conformance.imports.footprint import Footprint
from fsdp_conformance.imports.marking import marked_file

#: The lines of a wheel's RECORD that are the same wherever it is installed.
_RECORDED_CODE = re.compile(r"^(?!\.\.|__editable__)[^,\n]+\.(?:py|so),sha256=.*", re.MULTILINE)


def source_digest(loading: Footprint, step: Footprint, libraries: Iterable[str]) -> str:
    """Of each package that `loading` the adapter imported or a training `step` ran, and of `libraries`."""
    stepped = [path for path in step.marked_files if marked_file(path)[0].functions & step.functions]
    digests = []
    for root in {_top_level(Path(path)) for path in (*loading.marked_files, *stepped)}:
        for file in root.rglob("*.py") if root.is_dir() else [root]:
            with suppress(OSError):  # such as an editor's lock, which is a dangling link
                text = file.read_bytes().replace(b"\r\n", b"\n")
                digests.append(f"{file.relative_to(root.parent)} {hashlib.sha256(text).hexdigest()}")
    for library in libraries:
        with suppress(metadata.PackageNotFoundError):
            digests += _RECORDED_CODE.findall(metadata.distribution(library).read_text("RECORD") or "")
    return hashlib.sha256("\n".join(sorted(digests)).encode(errors="surrogateescape")).hexdigest()[:16]


def _top_level(path: Path) -> Path:
    while (path.parent / "__init__.py").exists():
        path = path.parent
    return path
