"""The subcommands that work on stored reports: `report`, `compare`, `gate` and `expect`."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fsdp_conformance.errors import SetupError
from fsdp_conformance.report.compare import compare, comparison_lines
from fsdp_conformance.report.expectation_format import read_source
from fsdp_conformance.report.expectation_update import EMPTY_FILE, update_expectations
from fsdp_conformance.report.expectations import load_expectations, objected_ids
from fsdp_conformance.report.files import write_text
from fsdp_conformance.report.gate import ALL, Demands, decide
from fsdp_conformance.report.merge import read_merged
from fsdp_conformance.report.scoreboard import render_scoreboard
from fsdp_conformance.report.storage import RENDERINGS, REPORT_NAME, read_report, write_reports
from fsdp_conformance.report.terminal import explain, header_lines, summary_lines
from fsdp_conformance.report.text import count, one_line
from fsdp_conformance.report.validation import schema_text
from fsdp_conformance.spec.features import CORE
from fsdp_conformance.spec.verdicts import Verdict

_MERGED = "a report.json or its folder; several are merged as the parts of one job"


def register(subparsers: Any) -> None:
    """Add the subcommands to what `ArgumentParser.add_subparsers` returned."""
    for name, summary, configure, handler in (
        ("report", "show, merge or render stored reports", _configure_report, _report),
        ("compare", "compare implementations, or runs of one", _configure_compare, _compare),
        ("gate", "exit 0 only if a report proves the required profiles", _configure_gate, _gate),
        ("expect", "update an expectations file from a report", _configure_expect, _expect),
    ):
        parser = subparsers.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        configure(parser)
        parser.set_defaults(handler=handler)


def _configure_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="*", type=Path, metavar="REPORT", help=_MERGED)
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="write every format into DIR")
    parser.add_argument("--explain", action="store_true", help="explain each case that failed the run")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of report.json")


def _report(args: argparse.Namespace) -> int:
    if args.schema:
        print(schema_text(), end="")
        return 0
    if not args.reports:
        raise SetupError("Name a report, as in: fsdp-conformance report reports/latest")
    report = read_merged(args.reports)
    if args.output:
        write_reports(report, args.output)
    _print([*header_lines(report.run), ""])
    if args.explain:
        clauses = {clause.id: clause for clause in report.clauses}
        objected = objected_ids(report)
        for case in report.cases:
            if case.id in objected:
                _print([f"=== {one_line(case.id, 400)} ===", explain(case, clauses), ""])
    _print(summary_lines(report))
    if args.output:
        _print(["", f"Wrote {', '.join([REPORT_NAME, *RENDERINGS])} to {args.output}"])
    return 0


def _configure_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reports",
        nargs="+",
        type=Path,
        metavar="REPORT",
        help="a report.json or its folder; give runs of one implementation oldest first",
    )
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write a scoreboard to FILE")


def _compare(args: argparse.Namespace) -> int:
    if args.markdown and args.markdown.suffix.lower() == ".json":
        raise SetupError(f"{args.markdown}: --markdown would overwrite this report. Name a .md file.")
    comparison = compare([read_report(path) for path in args.reports])
    if args.markdown:
        write_text(args.markdown, render_scoreboard(comparison))
    _print(comparison_lines(comparison))
    return 0


def _configure_gate(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit codes: 0 accepted, 1 wrong verdicts or an incomplete run, 2 a broken set-up."
    add = parser.add_argument
    add("reports", nargs="+", type=Path, metavar="REPORT", help=_MERGED)
    add(
        "--profile",
        action="append",
        type=_word,
        metavar="P",
        help=f"a required profile, repeatable (default: {CORE}); {ALL} is core and every claimed feature",
    )
    add("--device", type=_word, metavar="D", help="the device type that the run must have used")
    add("--backend", type=_word, metavar="B", help="the backend that the run must have used")
    add("--min-devices", type=_positive, metavar="N", help="the fewest devices that the run may have had")
    add("--expect", type=Path, metavar="FILE", help="demand the verdicts of this expectations file")
    add("--allow-shared-devices", action="store_true", help="accept ranks that shared a device")
    add("--allow-redirected-cuda", action="store_true", help="accept torch.cuda standing for another device")


def _gate(args: argparse.Namespace) -> int:
    demands = Demands(
        profiles=tuple(name.strip() for names in args.profile or [CORE] for name in names.split(",")),
        device=args.device,
        backend=args.backend,
        min_devices=args.min_devices,
        expectations=load_expectations(args.expect) if args.expect else None,
        allow_shared_devices=args.allow_shared_devices,
        allow_redirected_cuda=args.allow_redirected_cuda,
    )
    decision = decide(read_merged(args.reports), demands)
    _print(decision.lines())
    return decision.exit_code


def _configure_expect(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reports", nargs="+", type=Path, metavar="REPORT", help=_MERGED)
    add("--update", required=True, type=Path, metavar="FILE", help="the file to update or to create")
    add("--reason", type=str.strip, metavar="TEXT", help="the reason of new entries (default: a placeholder)")
    add("--dry-run", action="store_true", help="only list the changes")


def _expect(args: argparse.Namespace) -> int:
    path: Path = args.update
    report = read_merged(args.reports)
    source = read_source(path) if path.exists() else ""
    update = update_expectations(source if source.strip() else EMPTY_FILE, path, report, args.reason)
    if not args.dry_run and (update.changes or not source.strip()):
        write_text(path, update.text)
    _print(one_line(change, 400) for change in update.changes)
    _print([f"{path}: {count(len(update.changes), 'change')}" + (", not written" if args.dry_run else "")])
    if not args.dry_run:
        _print(
            f"{path}:{line}: fill in the reason; runs refuse the placeholder" for line in update.unexplained
        )
    errors = [case.id for case in report.cases if case.verdict is Verdict.ERROR]
    _print(f"{one_line(name, 400)}: the verdict is error, which cannot be expected" for name in errors)
    return 1 if errors else 0


def _word(text: str) -> str:
    # An unset shell variable must not switch a demand off.
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text.strip().lower()


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def _print(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))
