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
from fsdp_conformance.mutants.catalog import Mutant
from fsdp_conformance.report.results import CaseResult

#: `check_is_root` is a question to PyTorch's wrapper.
_ASSERTING_CALL = re.compile(r"assert\w+|fail|must_raise|identical|same_shapes|check|check_(?!is_root)\w+")
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)', re.MULTILINE)
#: The frames of one exception, its type, and the text up to the next exception.
_TRACEBACK = re.compile(
    r"^Traceback \(most recent call last\):\n((?:  .*\n)+)([\w.]+)((?s:.*?))(?=^Traceback \(|\Z)",
    re.MULTILINE,
)
_WAS_HANDLED = re.compile(r"^(During handling of the above|The above exception was)", re.MULTILINE)

_Definition = ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign


@dataclass(frozen=True, order=True)
class Assertion:
    file: str
    first_line: int
    last_line: int
    text: str
    #: The function that it calls. Empty for `assert` and `raise`.
    callee: str

    def __str__(self) -> str:
        return f"suites/{Path(self.file).name}:{self.first_line}: {self.text[:100]}"

    def failed_in(self, result: CaseResult) -> bool:
        """A failure while its arguments were computed is not its own."""
        callees = (self.callee, "__exit__") if self.callee else ("",)
        return any(
            file == self.file and self.first_line <= line <= self.last_line and callee in callees
            for rank in result.ranks
            for file, line, callee in _failed_calls(rank.traceback)
        )


def assertions_of(case: Case) -> frozenset[Assertion]:
    """Those in its method, and in whatever of the same file the method names."""
    return reached_from(case.address.file, case.address.class_name, written_name(case))


def provoke(
    bench: Bench, mutant: Mutant, cases: Sequence[Case], open_ones: set[Assertion]
) -> Iterator[tuple[Assertion, Case]]:
    """Runs the mutant's cases that reach one of `open_ones`, and takes out each that it makes fail."""
    names = {mutant.clause, *mutant.also}
    own = (case for case in cases if names & {case.suite, *(clause.id for clause in case.clauses)})
    for case in breadth_first(own, mutant.hint):
        if reached := assertions_of(case) & open_ones:
            result = bench.run(mutant.adapter, case)
            failed = [each for each in sorted(reached) if each.failed_in(result)]
            if failed and bench.unmutated_passes(case):
                open_ones -= set(failed)
                yield from ((each, case) for each in failed)


def _failed_calls(story: str) -> Iterator[tuple[str, int, str]]:
    """The file, line and callee of each frame of a failed check. The engine's own `assert` is no check."""
    for stack, kind, rest in _TRACEBACK.findall(story):
        frames = _FRAME.findall(stack)
        folders = (Path(file).parent.name for file, *_ in reversed(frames))
        raiser = next((name for name in folders if name.startswith(("suites", "reference_impl"))), "")
        is_check = kind.endswith("Mismatch") or (kind == "AssertionError" and raiser == "suites")
        if is_check and not _WAS_HANDLED.search(rest):
            callees = [*(function for *_, function in frames[1:]), ""]
            for (file, line, _), callee in zip(frames, callees, strict=False):
                yield file, int(line), callee


@cache
def _definitions(file: str, class_name: str) -> list[_Definition]:
    """The file's top-level definitions, and the members of this class and of its bases in the file."""
    nodes = ast.parse(Path(file).read_bytes()).body
    lineage = [class_name]
    for node in nodes[::-1]:
        if isinstance(node, ast.ClassDef) and node.name in lineage:
            lineage += map(_name_in, node.bases)
            nodes = [*(other for other in nodes if other is not node), *node.body]
    return [node for node in nodes if isinstance(node, _Definition)]


@cache
def reached_from(file: str, class_name: str, method: str) -> frozenset[Assertion]:
    names, nodes = ["setUp", "tearDown", method], []
    for name in names:
        for definition in _definitions(file, class_name):
            if name == _defined_name(definition):
                nodes += list(ast.walk(definition))
                named = {_name_in(node) for node in ast.walk(definition)}
                names += sorted(named - {"", *names})
    return frozenset(
        Assertion(
            file,
            node.lineno,
            node.end_lineno or node.lineno,
            ast.unparse(node),
            _name_in(node.func) if isinstance(node, ast.Call) else "",
        )
        for node in nodes
        if isinstance(node, ast.Assert | ast.Raise | ast.Call) and _asserts(node)
    )


def _defined_name(definition: _Definition) -> str:
    if isinstance(definition, ast.Assign):
        return _name_in(definition.targets[0])
    return _name_in(definition.target) if isinstance(definition, ast.AnnAssign) else definition.name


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
