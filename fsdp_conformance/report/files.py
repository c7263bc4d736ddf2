"""Reading and writing the files that users keep, with errors that name the file."""

import json
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from fsdp_conformance.spec.errors import SetupError

T = TypeVar("T")
MEBIBYTE = 2**20


def read_text(path: Path, what: str, max_bytes: int) -> str:
    """The text of `path` in any Unicode encoding, with or without a byte order mark."""
    too_large = SetupError(f"{path}: too large for {what}; the limit is {max_bytes // MEBIBYTE} MiB.")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)  # a pipe has no size until it is read
    except OSError as error:
        raise SetupError(f"{path}: cannot read {what}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise too_large
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: not UTF-8 text. If this is {what}, save it as UTF-8.") from None


def read_json(path: Path, kind: type[T], what: str, remedy: str) -> T:
    """A file that one of our commands wrote from a `kind`."""
    try:
        return msgspec.json.decode(read_text(path, what, 256 * MEBIBYTE), type=kind)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is not {what} ({error}). {remedy}") from None


def write_json(path: Path, value: object) -> None:
    write_text(path, msgspec.json.encode(value).decode() + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that a reader sees the old text or the new and never a part."""
    data = text.encode("utf-8", "backslashreplace")
    try:
        if path.exists() and not path.is_file():  # /dev/stdout must be written to, not replaced
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise SetupError(f"{path}: cannot write: {error.strerror}.") from None


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
