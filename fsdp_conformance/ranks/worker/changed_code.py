"""Runs an installed implementation with the text of some files changed. Nothing on disk is touched.

The functions that were imported from those files get new code, so a fork server can go from one change to
the next without importing again. Changes outside functions therefore have no effect.
"""

import gc
import linecache
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType

from fsdp_conformance.spec.errors import SetupError

_originals: dict[FunctionType, CodeType] = {}


def change_code(sources: Mapping[str, str]) -> None:
    """`sources` has the new text of each file, by its path. What an earlier call changed is put back."""
    while _originals:
        function, code = _originals.popitem()
        function.__code__ = code
        linecache.cache.pop(code.co_filename, None)
    if not sources:
        return
    gc.unfreeze()  # or the collector would not list them
    functions = [each for each in gc.get_objects() if type(each) is FunctionType]
    gc.freeze()
    for path, source in sources.items():
        own = [function for function in functions if function.__code__.co_filename == path]
        if not own:
            raise SetupError(f"Nothing has imported {path}. Import it in the adapter's `preload`.")
        before, after = (
            dict(_codes(compile(text, path, "exec", dont_inherit=True)))
            for text in (Path(path).read_bytes(), source)
        )
        new = {(code.co_firstlineno, code.co_name): after.get(place) for place, code in before.items()}
        for function in own:
            _replace(function, new.get((function.__code__.co_firstlineno, function.__code__.co_name)))
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)


def _replace(function: FunctionType, code: CodeType | None) -> None:
    if code is None or code.co_name == "<lambda>":  # Several of those may start on one line.
        return
    if code.co_freevars != function.__code__.co_freevars:
        raise SetupError(
            f"The change to {function.__qualname__} alters its closure, so it cannot be applied."
        )
    _originals[function] = function.__code__
    function.__code__ = code


def _codes(code: CodeType, place: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], CodeType]]:
    """Each function inside `code`, with a place that does not depend on line numbers."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    for index, each in enumerate(inner):
        own = (*place, each.co_name, sum(other.co_name == each.co_name for other in inner[:index]))
        yield own, each
        yield from _codes(each, own)
