"""Finds the object that a user names as `module:attr`, `path.py` or `path.py:attr`."""

import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType

from fsdp_conformance.imports import own_packages
from fsdp_conformance.spec.errors import SetupError, nearest

#: For the name of a module from a file, so that `deepspeed.py` can import the library of the same name.
_FILE_PREFIX = "_fsdp_file_"


def split_target(target: str) -> tuple[str, str]:
    """(module or path, attribute); the attribute is empty if none is given."""
    if ":" not in target or target.lower().endswith(".py"):
        return target, ""
    source, _, attribute = target.rpartition(":")
    return source.strip(), attribute.strip()


def is_path(source: str) -> bool:
    return source.lower().endswith(".py") or os.sep in source


def import_source(source: str) -> ModuleType:
    with as_setup_error(f"Importing {source}"):
        return _import_file(Path(source).expanduser()) if is_path(source) else _import_module(source)


@contextmanager
def as_setup_error(action: str) -> Iterator[None]:
    """For a user's code, which may also exit, or call `pytest.importorskip`."""
    try:
        yield
    except (SetupError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise SetupError(f"{action} failed: {describe_failure(error)}") from error


def find_attribute(module: ModuleType, attribute: str) -> object:
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        public = [name for name in dir(module) if not name.startswith("_")]
        where = module.__file__ if module.__name__.startswith(_FILE_PREFIX) else module.__name__
        raise SetupError(f"{where} has no {attribute!r}. {nearest(attribute, public)}") from None


def describe_failure(error: BaseException) -> str:
    """The exception and the last line of the user's code that it passed, without a whole traceback."""
    summary = f"{type(error).__name__}: {error}"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not re.search("importlib|contextlib|_pytest", frame.filename) and frame.filename != __file__
    ]
    if frames and not isinstance(error, SyntaxError):
        summary += f" (at {frames[-1].filename}:{frames[-1].lineno})"
    if isinstance(error, ModuleNotFoundError) or "could not import" in summary:
        summary += ". Install it, or put its folder on PYTHONPATH."
    return summary


def _add_to_path(folder: str) -> None:
    for folders in (sys.path, own_packages.users_folders):
        if folder not in folders:
            folders.append(folder)


def _import_module(name: str) -> ModuleType:
    # The `pytest` script, unlike `python -m pytest`, leaves the working folder off the path.
    _add_to_path(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    if not path.is_file():
        raise SetupError(f"There is no file {path}. Check the path; it is relative to {Path.cwd()}.")
    name = f"{_FILE_PREFIX}{path.stem.replace('.', '_')}"
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise SetupError(f"{path} is not a Python file. Name one that ends in .py.")
    _add_to_path(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
