"""`fsdp-conformance compare`: implementations, or runs of one, side by side."""

import argparse
from pathlib import Path

from fsdp_conformance.cli.arguments import print_lines
from fsdp_conformance.report.compare import compare, comparison_lines
from fsdp_conformance.report.files import write_text
from fsdp_conformance.report.render.scoreboard import render_scoreboard
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.spec.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reports",
        nargs="+",
        type=Path,
        metavar="REPORT",
        help="a report.json or its folder; give runs of one implementation oldest first",
    )
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write a scoreboard to FILE")


def run(args: argparse.Namespace) -> int:
    if args.markdown and args.markdown.suffix.lower() == ".json":
        raise SetupError(f"{args.markdown}: --markdown would overwrite this report. Name a .md file.")
    comparison = compare([read_report(path) for path in args.reports])
    if args.markdown:
        write_text(args.markdown, render_scoreboard(comparison))
    print_lines(comparison_lines(comparison))
    return 0
