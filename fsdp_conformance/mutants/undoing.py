"""Real changes as mutants: each puts an older version of one statement or block back into a function.

The older source is read from a folder, such as an unpacked wheel or a git worktree. None of it is stored.
"""

import ast
import builtins
import difflib
import re
import symtable
import textwrap
from collections.abc import Iterator, Sequence

from fsdp_conformance.mutants.operators import Change, line_starts, span_of

_BLOCKS = ("body", "orelse", "finalbody")
_MESSAGES = re.compile(r"warnings\.warn|_?log(ger|ging)?\.\w+")


def undone_in(file: str, source: str, older: str) -> Iterator[Change]:
    """Without those that use a name which no longer exists, since any case at all would catch them."""
    starts, before = line_starts(source), dict(_functions(ast.parse(older), ""))
    undefined = _undefined_names(source)
    for name, function in _functions(ast.parse(source), ""):
        if name not in before:
            continue
        for now, then, anchor in _differences(_code_of(function.body), _code_of(before[name].body)):
            # What the newer version has dropped goes back in beside a statement that both have.
            first, last = (now[0], now[-1]) if now else (anchor, anchor)
            if source.encode().startswith(b"elif", span_of(first, starts)[0]):
                then = [ast.If(ast.Constant(True), then or [ast.Pass()], [])]
                prefix = "el"
            else:
                prefix = ""
            new = prefix + textwrap.indent(_text(then) or "pass", " " * first.col_offset).lstrip()
            span = span_of(first, starts)[0], span_of(last, starts)[1]
            change = Change(file, name, first.lineno, _text(now or [anchor]), new, span)
            if _is_sound(change.apply(source), undefined):
                yield change


def _functions(node: ast.AST, prefix: str) -> Iterator[tuple[str, ast.FunctionDef]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            yield from _functions(child, f"{prefix}{child.name}.")


def _code_of(block: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Without docstrings, messages and checks that only raise, which change no result."""

    def is_check(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.If):
            return not statement.orelse and all(isinstance(each, ast.Raise) for each in statement.body)
        return isinstance(statement, ast.Assert)

    return [s for s in block if not is_check(s) and not _only_speaks(s)]


def _only_speaks(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Expr):
        return False
    value = statement.value
    return isinstance(value, ast.Constant) or (
        isinstance(value, ast.Call) and bool(_MESSAGES.fullmatch(ast.unparse(value.func)))
    )


def _differences(
    now: list[ast.stmt], then: list[ast.stmt]
) -> Iterator[tuple[list[ast.stmt], list[ast.stmt], ast.stmt]]:
    """The smallest runs of statements that differ. Where the newer run is empty, the older has its anchor."""
    if not now:
        return
    matcher = difflib.SequenceMatcher(None, [*map(_head, now)], [*map(_head, then)], autojunk=False)
    for kind, start, end, old_start, old_end in matcher.get_opcodes():
        newer, older = now[start:end], then[old_start:old_end]
        if kind == "equal":
            for one, other in zip(newer, older, strict=True):
                for block in _BLOCKS:
                    yield from _differences(*(_code_of(getattr(s, block, ())) for s in (one, other)))
        elif newer:
            yield newer, older, newer[0]
        elif start < len(now):
            yield [], [*older, now[start]], now[start]
        else:
            yield [], [now[-1], *older], now[-1]


def _head(statement: ast.stmt) -> str:
    """A compound statement is known by its first line, and compared block by block."""
    if isinstance(statement, ast.AnnAssign) and statement.value is not None:
        return f"{ast.unparse(statement.target)} = {ast.unparse(statement.value)}"
    return ast.unparse(statement).partition("\n")[0]


def _text(statements: Sequence[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def _is_sound(source: str, undefined_before: set[str]) -> bool:
    try:
        return _undefined_names(source) <= undefined_before
    except SyntaxError:  # such as a block on the line of its `if`
        return False


def _undefined_names(source: str) -> set[str]:
    def read_globals(scope: symtable.SymbolTable) -> set[str]:
        own = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
        return own.union(*map(read_globals, scope.get_children()))

    module = symtable.symtable(source, "", "exec")
    defined = {s.get_name() for s in module.get_symbols() if s.is_assigned() or s.is_imported()}
    return read_globals(module) - defined - set(vars(builtins))
