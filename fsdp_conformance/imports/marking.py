"""Compiles a source file so that each of its functions leaves a mark when it runs.

A tracer would slow every case by half. A mark is the reading of one attribute, which costs next to nothing
and which `torch.compile` traces through. Line numbers and signatures stay as they are.
"""

import ast
import hashlib
import importlib.util
import marshal
import sys
from collections import defaultdict
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

_ALIAS, _PREFIX = "__fsdp_marks__", "ran_"
_Function = ast.FunctionDef | ast.AsyncFunctionDef

#: Each marked function reads its own attribute of this.
marks = ModuleType(_ALIAS)


def _note(name: str) -> None:
    if not name.startswith(_PREFIX):
        raise AttributeError(name)
    setattr(marks, name, None)


marks.__getattr__ = _note  # type: ignore[method-assign]


def take_marks() -> frozenset[str]:
    """Those of the functions that have run since the last call."""
    taken = frozenset(name for name in list(vars(marks)) if name.startswith(_PREFIX))
    for name in taken:
        vars(marks).pop(name, None)
    return taken


class Outline(NamedTuple):
    """A file's contents as digests, which comments and layout do not change."""

    #: Of what runs when the file is imported.
    top_level: str
    #: The mark of each function, which is a digest of its code.
    functions: frozenset[str]


def mark(tree: ast.Module, path: str) -> Outline:
    """Changes `tree`."""
    functions = [node for node in ast.walk(tree) if isinstance(node, _Function)]
    bodies = [function.body for function in functions]
    names = _marks_of(functions, tree, path)
    for function in functions:
        function.body = []
    outline = Outline(_digest(_top_level(tree)), frozenset(names))
    for function, body, name in zip(functions, bodies, names, strict=True):
        function.body = _with_first(f"{_ALIAS}.{name}", body)
    if functions:
        tree.body = _with_first(f"from {__name__} import marks as {_ALIAS}", tree.body)
    return outline


def marked_file(path: str) -> tuple[Outline, CodeType]:
    """Cached in `__pycache__`, beside Python's own bytecode."""
    source, cache = Path(path).read_bytes(), importlib.util.cache_from_source(path, optimization="marked")
    key = importlib.util.source_hash(source + path.encode() + Path(__file__).read_bytes())
    with suppress(OSError, EOFError, ValueError, TypeError):
        stored_key, outline, code = marshal.loads(Path(cache).read_bytes())
        if stored_key == key:
            return Outline(*outline), code
    outline = mark(tree := ast.parse(source, path), path)
    code = compile(tree, path, "exec", dont_inherit=True)
    if not sys.dont_write_bytecode:
        SourceFileLoader("", path).set_data(cache, marshal.dumps((key, tuple(outline), code)))
    return outline, code


def _marks_of(functions: list[_Function], tree: ast.Module, path: str) -> list[str]:
    """Functions of one name in one class share a mark, since a later one may replace an earlier."""
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    owners = {child: node.name for node in classes for child in node.body}
    code: dict[tuple[str, str], str] = defaultdict(str)
    for node in functions:
        code[owners.get(node, ""), node.name] += ast.dump(node)
    keys = [(owners.get(node, ""), node.name) for node in functions]
    return [_PREFIX + _digest(f"{path} {key} {code[key]}") for key in keys]


def _top_level(tree: ast.Module) -> str:
    """A new function does nothing until changed code calls it, unless it takes over a name."""
    plain = [node for node in tree.body if isinstance(node, _Function) and not node.decorator_list]
    text = " ".join(ast.dump(node) for node in tree.body if node not in plain)
    return text + " ".join(node.name for node in plain if repr(node.name) in text or "__" in node.name)


def _with_first(statement: str, body: list[ast.stmt]) -> list[ast.stmt]:
    """After what must come first: a docstring, and imports from `__future__`."""
    first = body[0]
    start = int(isinstance(first, ast.Expr) and isinstance(getattr(first.value, "value", None), str))
    while start < len(body) and getattr(body[start], "module", "") == "__future__":
        start += 1
    line, new = body[min(start, len(body) - 1)].lineno, ast.parse(statement).body[0]
    ast.increment_lineno(new, line - 1)  # A line that runs anyway, or coverage would count another.
    return [*body[:start], new, *body[start:]]


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()
