"""`fsdp-conformance expect`: updates an expectations file from a report."""

import argparse
from pathlib import Path

from fsdp_conformance.cli.arguments import MERGED_REPORTS, print_lines
from fsdp_conformance.report.expectations.parsing import read_source
from fsdp_conformance.report.expectations.update import EMPTY_FILE, update_expectations
from fsdp_conformance.report.files import write_text
from fsdp_conformance.report.merge import read_merged
from fsdp_conformance.report.text import count, one_line
from fsdp_conformance.spec.verdicts import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reports", nargs="+", type=Path, metavar="REPORT", help=MERGED_REPORTS)
    add("--update", required=True, type=Path, metavar="FILE", help="the file to update or to create")
    add("--reason", type=str.strip, metavar="TEXT", help="the reason of new entries (default: a placeholder)")
    add("--dry-run", action="store_true", help="only list the changes")


def run(args: argparse.Namespace) -> int:
    path: Path = args.update
    report = read_merged(args.reports)
    source = read_source(path) if path.exists() else ""
    update = update_expectations(source if source.strip() else EMPTY_FILE, path, report, args.reason)
    if not args.dry_run and (update.changes or not source.strip()):
        write_text(path, update.text)
    print_lines(one_line(change, 400) for change in update.changes)
    print_lines(
        [f"{path}: {count(len(update.changes), 'change')}" + (", not written" if args.dry_run else "")]
    )
    if not args.dry_run:
        print_lines(
            f"{path}:{line}: fill in the reason; runs refuse the placeholder" for line in update.unexplained
        )
    errors = [case.id for case in report.cases if case.verdict is Verdict.ERROR]
    print_lines(f"{one_line(name, 400)}: the verdict is error, which cannot be expected" for name in errors)
    return 1 if errors else 0
