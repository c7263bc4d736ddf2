"""Carries what a run has downloaded into the usual caches, without replacing anything there."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from fsdp_conformance.sandbox.view import FileChange, is_within

_UNFINISHED = (".incomplete", ".partial", ".lock", ".tmp")


def cache_folders(variables: Mapping[str, str], start: Path) -> list[Path]:
    def first(*names: str, otherwise: Path) -> Path:
        given = next(filter(None, map(variables.get, names)), None)
        return start / os.path.expanduser(given) if given else otherwise

    home = first("HOME", otherwise=Path.home())
    cache = first("XDG_CACHE_HOME", otherwise=home / ".cache")
    hugging_face = first("HF_HOME", otherwise=cache / "huggingface")
    folders = [
        first("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", otherwise=hugging_face / "hub"),
        first("HF_DATASETS_CACHE", otherwise=hugging_face / "datasets"),
        first("HF_MODULES_CACHE", otherwise=hugging_face / "modules"),
        first("TORCH_HOME", otherwise=cache / "torch") / "hub",
        first("TIKTOKEN_CACHE_DIR", otherwise=Path(tempfile.gettempdir(), "data-gym-cache")),
        first("CACHED_PATH_CACHE_ROOT", otherwise=home / ".cache" / "cached_path"),
    ]
    # A variable that names the script's own folder must not make all its files downloads.
    return [folder.resolve() for folder in folders if not is_within(start, folder.resolve())]


def keep_downloads(changes: Iterable[FileChange], caches: list[Path]) -> None:
    new = {
        change.path: change.content
        for change in changes
        if change.content is not None
        and any(is_within(change.path, cache) and _is_finished(change.path, cache) for cache in caches)
    }
    # Links come last, so that none points at nothing.
    for path, content in sorted(new.items(), key=lambda each: each[1].is_symlink()):
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        with suppress(OSError):  # it will be downloaded again
            if not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    shutil.move(content, draft)
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)


def _is_finished(path: Path, cache: Path) -> bool:
    parts = path.relative_to(cache).parts
    return not any(part.endswith(_UNFINISHED) or part.startswith(("tmp", "__pycache__")) for part in parts)
