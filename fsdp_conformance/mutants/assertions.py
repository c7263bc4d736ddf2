"""Finds the assertions in the suites, and which of them a mutant can make fail.

One that none can may be a check that cannot fail.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fsdp_conformance.authoring.description import Case, written_name
from fsdp_conformance.mutants.bench import Bench, breadth_first
from fsdp_conformance.mutants.catalog import Entry
from fsdp_conformance.results import CaseResult

_ASSERTING_CALL = re.compile(r"assert\w+|fail|must_raise|identical|same_shapes|check|check_\w+")
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)
_FAILED_ASSERTION = re.compile(r"^(AssertionError|[\w.]*Mismatch)\b", re.MULTILINE)


@dataclass(frozen=True, order=True)
class Assertion:
    file: str
    first_line: int
    last_line: int
    text: str

    def __str__(self) -> str:
        return f"suites/{Path(self.file).name}:{self.first_line}: {self.text[:100]}"


def assertions_of(case: Case) -> frozenset[Assertion]:
    """Those in its method, and in whatever of the same file the method names."""
    return _reached_from(case.address.file, written_name(case))


def provoke(
    bench: Bench, mutant: Entry, cases: Sequence[Case], open_ones: set[Assertion]
) -> Iterator[tuple[Assertion, Case]]:
    """Runs the mutant's cases that reach one of `open_ones`, and takes out each that it makes fail."""
    names = {mutant.clause, *mutant.also}
    own = (case for case in cases if names & {case.suite, *(clause.id for clause in case.clauses)})
    for case in sorted(breadth_first(own), key=lambda case: mutant.hint not in case.id):
        if reached := assertions_of(case) & open_ones:
            lines = _failed_lines(bench.run(mutant.adapter, case))
            failed = [
                each
                for each in sorted(reached)
                if any(
                    file == each.file and each.first_line <= line <= each.last_line for file, line in lines
                )
            ]
            if failed and bench.unmutated_passes(case):
                open_ones -= set(failed)
                yield from ((each, case) for each in failed)


def _failed_lines(result: CaseResult) -> set[tuple[str, int]]:
    stories = [rank.traceback for rank in result.ranks if _FAILED_ASSERTION.search(rank.traceback)]
    return {(file, int(line)) for story in stories for file, line in _FRAME.findall(story)}


@cache
def _definitions(file: str) -> list[ast.FunctionDef | ast.ClassDef | ast.Assign]:
    """Top-level definitions, and the methods of the classes of cases."""
    found: list[ast.FunctionDef | ast.ClassDef | ast.Assign] = []
    for node in ast.parse(Path(file).read_bytes()).body:
        if isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
            found += [method for method in node.body if isinstance(method, ast.FunctionDef)]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            found.append(node)
    return found


@cache
def _reached_from(file: str, method: str) -> frozenset[Assertion]:
    names, nodes = ["setUp", method], []
    for name in names:
        for definition in _definitions(file):
            if name == (
                ast.unparse(definition.targets[0]) if isinstance(definition, ast.Assign) else definition.name
            ):
                nodes += list(ast.walk(definition))
                named = {_name_in(node) for node in ast.walk(definition)}
                names += sorted(named - set(names))
    return frozenset(
        Assertion(file, node.lineno, node.end_lineno or node.lineno, ast.unparse(node))
        for node in nodes
        if isinstance(node, ast.Assert | ast.Raise | ast.Call) and _asserts(node)
    )


def _asserts(node: ast.Assert | ast.Raise | ast.Call) -> bool:
    if isinstance(node, ast.Call):
        return bool(_ASSERTING_CALL.fullmatch(_name_in(node.func))) or ast.unparse(node.func).endswith(
            "compare.close"
        )
    return isinstance(node, ast.Assert) or bool(
        re.match(r"raise (Mismatch|AssertionError)", ast.unparse(node))
    )


def _name_in(node: ast.AST) -> str:
    return getattr(node, "attr", "") or getattr(node, "id", "")
