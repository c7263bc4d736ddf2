"""`fsdp-conformance reach`: which statements of an implementation the suites run."""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fsdp_conformance.cli.arguments import print_lines
from fsdp_conformance.cli.run import run_suites
from fsdp_conformance.mutants.reach import Statement, collect_reach, source_files
from fsdp_conformance.observe.statements import VARIABLE
from fsdp_conformance.plugin.time_left import TimeLeft
from fsdp_conformance.report.files import write_json
from fsdp_conformance.report.render.terminal import table
from fsdp_conformance.spec.errors import SetupError

#: pytest's statuses for a run that went to its end, whatever the verdicts.
_FINISHED = (0, 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        default=Path("reports/latest/reach.json"),
        metavar="FILE",
        help="each statement's cases",
    )
    add("package", metavar="PACKAGE", help="a package or module, or its path")
    add("options", nargs=argparse.REMAINDER, metavar="...", help="the options of `run`")


def run(args: argparse.Namespace) -> int:
    root, files = source_files(args.package.strip())
    with tempfile.TemporaryDirectory() as folder:
        pattern = str(root / "*") if len(files) > 1 else str(files[0])
        os.environ[VARIABLE] = json.dumps({"folder": folder, "files": [pattern]})
        try:
            status = run_suites(args.options, TimeLeft())
        finally:
            del os.environ[VARIABLE]
        reach = collect_reach(args.package.strip(), Path(folder))
    found = reach.files
    if not any(statement.cases for statements in found.values() for statement in statements):
        raise SetupError(f"No case ran a statement of {args.package}. Is it what --fsdp-impl uses?")
    write_json(args.output, reach)
    print_lines(["", *_unreached(found), "", *_summary(found), f"Each statement's cases: {args.output}"])
    if status in _FINISHED:
        return 0
    print("The run ended early, so this is only what its cases had covered by then.")
    return status


def _unreached(found: dict[str, list[Statement]]) -> Iterator[str]:
    yield "Not covered, apart from raises and asserts:"
    for file, statements in found.items():
        lines = defaultdict(list)
        for statement in statements:
            if not statement.cases and not statement.guard:
                lines[statement.function].append(str(statement.line))
        yield from (f"  {file} {function}: {', '.join(numbers)}" for function, numbers in lines.items())


def _summary(found: dict[str, list[Statement]]) -> list[str]:
    def share(statements: list[Statement]) -> str:
        reached = sum(bool(statement.cases) for statement in statements)
        return f"{reached}/{len(statements)} = {100 * reached // len(statements)}%" if statements else "-"

    everything = [statement for statements in found.values() for statement in statements]
    rows = [
        [name, share(statements), share([each for each in statements if not each.guard])]
        for name, statements in (*found.items(), ("total", everything))
    ]
    return table([["file", "covered", "without raises and asserts"], *rows], numeric=True)
