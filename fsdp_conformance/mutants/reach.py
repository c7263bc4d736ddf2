"""Which statements of an implementation a run reached, and by which cases. Faults elsewhere go unseen."""

import ast
import importlib.util
import os
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import coverage

from fsdp_conformance.imports.user_code import as_setup_error
from fsdp_conformance.spec.errors import SetupError

_RUNS_NOTHING = (ast.Global, ast.Nonlocal, ast.Try)


@dataclass(frozen=True)
class Statement:
    line: int
    function: str
    #: A `raise` or an `assert`: most can be reached only by misuse.
    guard: bool
    #: Positions in `Reach.cases`.
    cases: list[int]


@dataclass(frozen=True)
class Reach:
    """What `reach` writes, and `mutants --package` reads."""

    package: str
    cases: list[str]
    files: dict[str, list[Statement]]
    format: Literal[1] = 1


def source_files(package: str) -> tuple[Path, list[Path]]:
    """The folder from which files are named, and the files, of a package, a module or a path."""
    root = Path(package).expanduser()
    if not (root.exists() and (os.sep in package or package.endswith(".py"))):
        sys.path.append(os.getcwd())
        with as_setup_error(f"Finding {package}"):
            spec = importlib.util.find_spec(package)
        if spec is None:
            raise SetupError(f"There is no package or path {package!r}. Name one as you would import it.")
        root = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))
    root = root.resolve()
    files = sorted(root.rglob("*.py")) if root.is_dir() else [root] * (root.suffix == ".py")
    if not files:
        raise SetupError(f"{package} has no Python source, so there is nothing to measure.")
    return root if root.is_dir() else root.parent, files


def collect_reach(package: str, folder: Path) -> Reach:
    """From the data that ranks have left in `folder`."""
    cases: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for path in sorted(folder.iterdir()):
        if not path.name.endswith("-journal"):
            data = coverage.CoverageData(path)
            data.read()
            for file in data.measured_files():
                for line, contexts in data.contexts_by_lineno(file).items():
                    cases[file][line].update(filter(None, contexts))
    ids = sorted({case for lines in cases.values() for reaching in lines.values() for case in reaching})
    numbers, (root, files) = {case: number for number, case in enumerate(ids)}, source_files(package)
    found = {str(file.relative_to(root)): _statements(file, cases[str(file)], numbers) for file in files}
    return Reach(package, ids, {name: statements for name, statements in found.items() if statements})


def _statements(file: Path, cases: dict[int, set[str]], numbers: dict[str, int]) -> list[Statement]:
    """Those inside functions. The rest ran when the file was imported, whatever the cases do."""
    found = []

    def visit(node: ast.AST, function: str, path: str) -> None:
        if function and isinstance(node, ast.stmt) and _runs(node):
            inner = [child.lineno for child in getattr(node, "body", []) if isinstance(child, ast.stmt)]
            last = max(node.lineno, min(inner) - 1) if inner else node.end_lineno or node.lineno
            reached = set().union(*(cases.get(line, ()) for line in range(node.lineno, last + 1)))
            is_guard = isinstance(node, ast.Raise | ast.Assert)
            found.append(
                Statement(node.lineno, function, is_guard, sorted(numbers[case] for case in reached))
            )
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            path = f"{path}.{node.name}".lstrip(".")
            function = function if isinstance(node, ast.ClassDef) else path
        for child in ast.iter_child_nodes(node):
            visit(child, function, path)

    with as_setup_error(f"Reading {file}"):
        visit(ast.parse(file.read_bytes()), "", "")
    return found


def _runs(node: ast.stmt) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_declaration = isinstance(node, ast.AnnAssign) and node.value is None
    return not (is_text or is_declaration or isinstance(node, _RUNS_NOTHING))
