"""The public bug reports in `bugs.toml`, each reproduced in a real implementation."""

import ast
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tomlkit

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.mutants.bench import CATCHES, breadth_first, gist, load_engine
from fsdp_conformance.mutants.chosen import MutantResult
from fsdp_conformance.mutants.patch import Patch
from fsdp_conformance.mutants.reach import source_files
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.settings import DEFAULT_ADAPTER


@dataclass(frozen=True)
class Bug:
    #: The report, as `owner/repository#number`.
    name: str
    about: str
    adapter: str = "torch-fsdp2"
    #: What takes the fix out of the installed torch. Files are named from `torch/distributed`.
    patch: str = ""
    #: Without a patch: the release that has the bug.
    release: str = ""
    #: What mends that release, if it is the installed torch. Written like `patch`.
    fix: str = ""
    #: Parts of case ids. With a patch they only decide what runs first; without, only these cases count.
    cases: Sequence[str] = ()
    #: The choices of a generated program, for the case `as_given`.
    program: str = ""
    #: For a report that was unknown when the cases were written: its batch, and the result of the first try.
    batch: int = 0
    caught_blind: bool = False
    #: Why no case can fail for it: `sim` cannot show it, or the spec allows it. In a batch, that is a miss.
    left_out: str = ""

    @property
    def link(self) -> str:
        return "https://github.com/" + self.name.replace("#", "/issues/")


def changed_files(patch: str) -> tuple[tuple[str, str], ...]:
    root = source_files("torch.distributed.fsdp")[0].parent
    files = {root / name: text for name, text in Patch(patch).apply(root.joinpath).items()}
    for file, text in files.items():
        if _outline(text) != _outline(file.read_bytes()):
            raise SetupError(f"A patch to {file.name} has no effect outside functions. Move it into one.")
    return tuple((str(file), text) for file, text in files.items())


def _outline(source: str | bytes) -> str:
    """All but the bodies of the functions."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body = []
    return ast.dump(tree)


@cache
def bugs() -> dict[str, Bug]:
    tables = tomlkit.parse(Path(__file__).with_name("bugs.toml").read_text(encoding="utf-8")).unwrap()
    return {name: Bug(name, **fields) for name, fields in tables.items()}


def hunt_bug(
    runner: Runner, control: Runner, bug: Bug, cases: Sequence[Case], seconds: float
) -> MutantResult:
    """A case catches it if it fails, and passes without the bug, or else on the reference engine."""
    if bug.left_out:
        return MutantResult("left-out", bug.left_out)
    own = _cases_for(bug, cases)
    if not own:
        return MutantResult("missed", "no case is known to fail for it")
    try:
        load_engine(runner, bug.adapter, changed_files(bug.patch), bug.program)
    except SetupError as error:
        return MutantResult(
            "not-run" if bug.patch and bug.adapter.startswith("torch-") else "left-out", str(error)
        )
    deadline = time.monotonic() + seconds
    runner.plan(own)
    for count, case in enumerate(own, 1):
        result = runner.run(case)
        if result.verdict in CATCHES:
            mended = bug.adapter if bug.patch or bug.fix else DEFAULT_ADAPTER
            load_engine(control, mended, changed_files(bug.fix), bug.program)
            if control.run(case).verdict in (Verdict.PASS, Verdict.REFUSED):
                return MutantResult("caught", f"{case.id} ({gist(result)})")
        if time.monotonic() > deadline and count < len(own):
            return MutantResult("undecided", f"{count} of {len(own)} cases miss it")
    doubt = "" if bug.patch else f", or only {bug.release} has it"
    return MutantResult("missed", f"{len(own)} case(s) miss it{doubt}")


def _cases_for(bug: Bug, cases: Sequence[Case]) -> list[Case]:
    parts = ("::test_as_given",) if bug.program else bug.cases
    named = [case for part in parts for case in breadth_first(c for c in cases if part in c.id)]
    others = breadth_first(cases) if bug.patch and not bug.program else []
    return list({case.id: case for case in (*named, *others)}.values())
