"""`fsdp-conformance report`: shows, merges or renders stored reports."""

import argparse
from pathlib import Path

from fsdp_conformance.cli.arguments import MERGED_REPORTS, print_lines
from fsdp_conformance.report.encoding import schema_text
from fsdp_conformance.report.expectations import load_expectations, objected_ids
from fsdp_conformance.report.merge import read_merged
from fsdp_conformance.report.render.terminal import explain, header_lines, summary_lines
from fsdp_conformance.report.storage import RENDERINGS, REPORT_NAME, write_reports
from fsdp_conformance.report.text import one_line
from fsdp_conformance.spec.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="*", type=Path, metavar="REPORT", help=MERGED_REPORTS)
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="write every format into DIR")
    parser.add_argument("--explain", action="store_true", help="explain each case that failed the run")
    parser.add_argument("--expect", type=Path, metavar="FILE", help="as if the run had been given this file")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of report.json")


def run(args: argparse.Namespace) -> int:
    if args.schema:
        if args.reports or args.output or args.explain or args.expect:
            raise SetupError("--schema prints the schema and reads no report. Give it alone.")
        print(schema_text(), end="")
        return 0
    if not args.reports:
        raise SetupError("Name a report, as in: fsdp-conformance report reports/latest")
    report = read_merged(args.reports)
    if args.expect:
        report = load_expectations(args.expect).applied_to_report(report)
    if args.output:
        write_reports(report, args.output)
    print_lines([*header_lines(report.run), ""])
    if args.explain:
        clauses = {clause.id: clause for clause in report.clauses}
        objected = objected_ids(report)
        for case in report.cases:
            if case.id in objected:
                print_lines([f"=== {one_line(case.id, 400)} ===", explain(case, clauses), ""])
    print_lines(summary_lines(report))
    if args.output:
        print_lines(["", f"Wrote {', '.join([REPORT_NAME, *RENDERINGS])} to {args.output}"])
    return 0
