"""Reads back the files of weights that a run has left, whatever wrote them."""

import json
import os
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.check.journal import SavedTensor, Stored
from fsdp_conformance.check.rank.samples import leaves, sampled
from fsdp_conformance.report.text import one_line
from fsdp_conformance.sandbox.view import FileChange

_SAFETENSORS, _INDEX = ".safetensors", (".safetensors.index.json", ".bin.index.json")
_ARCHIVES, _ZIP_START = (".pt", ".pth", ".bin", ".ckpt", ".tar"), b"PK\x03\x04"
#: A script may save in every step.
_MOST_READ = 32


def read_back(changes: Iterable[FileChange]) -> list[Stored]:
    """The newest last. Older files are only listed."""
    files = {each.path: each.content for each in changes if each.content and each.content.is_file()}
    ordered = sorted(files.items(), key=lambda each: each[1].stat().st_ctime)
    recent = [path for path, _ in ordered if path.name.endswith((_SAFETENSORS, *_INDEX, *_ARCHIVES))]
    recent = recent[-_MOST_READ:]
    stored = []
    for path, content in ordered:
        tensors, keys, flaw = list[SavedTensor](), set[str](), ""
        try:
            if path in recent and path.name.endswith(_INDEX):
                _check_index(content, path.parent, files)
            elif path in recent:
                tensors, keys = _describe(_load(path, content))
        except _Unreadable as why:
            flaw = str(why)
        stored.append(Stored(str(path), content.stat().st_ctime, tuple(tensors), frozenset(keys), flaw))
    return stored


class _Unreadable(Exception):
    """Completes a sentence about the file."""


def _load(path: Path, content: Path) -> Any:
    if path.suffix == _SAFETENSORS:
        return _load_safetensors(content)
    with content.open("rb") as file:
        if file.read(len(_ZIP_START)) != _ZIP_START:  # some other program's format
            return {}
    if not zipfile.is_zipfile(content):
        raise _Unreadable("cannot be read back: its end is missing")
    try:
        return torch.load(content, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError):  # it has the script's own classes, or is no checkpoint
        return {}


def _load_safetensors(content: Path) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        return {}
    try:
        return load_file(content)
    except SafetensorError as error:
        raise _Unreadable(f"cannot be read back: {one_line(str(error))}") from None


def _describe(data: Any) -> tuple[list[SavedTensor], set[str]]:
    tensors, keys = [], set[str]()
    for trail, value in leaves(data, ()):
        if type(value) in (Tensor, torch.nn.Parameter) and value.is_floating_point() and value.ndim:
            if value.layout is torch.strided and not value.is_meta and value.element_size() > 1:
                tensors.append(sampled(trail, tuple(value.shape), value.detach().flatten(), None))
        else:
            keys.update(trail[:2])
    return tensors, keys


def _check_index(content: Path, folder: Path, files: dict[Path, Path]) -> None:
    try:
        places = json.loads(content.read_bytes())["weight_map"]
    except (ValueError, KeyError):
        raise _Unreadable("cannot be read back: it has no map of weights") from None
    for name in dict.fromkeys(places.values()):
        part = files.get(folder / name, folder / name)
        if not os.path.exists(part):
            raise _Unreadable(f"names {name}, which is not there")
        if held := _load(folder / name, part):
            for key in (key for key, place in places.items() if place == name and key not in held):
                raise _Unreadable(f"looks for {key} in {name}, which lacks it")
