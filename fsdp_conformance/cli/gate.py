"""`fsdp-conformance gate`: exits 0 only if a report proves the required profiles."""

import argparse
from pathlib import Path

from fsdp_conformance.cli.arguments import MERGED_REPORTS, print_lines, whole_number, word
from fsdp_conformance.report.expectations import load_expectations
from fsdp_conformance.report.gate import ALL, Demands, decide
from fsdp_conformance.report.merge import read_merged
from fsdp_conformance.report.render.annotations import annotated
from fsdp_conformance.spec.features import CORE, SCRIPT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit codes: 0 accepted, 1 wrong verdicts or an incomplete run, 2 a broken set-up."
    add = parser.add_argument
    add("reports", nargs="+", type=Path, metavar="REPORT", help=MERGED_REPORTS)
    add(
        "--profile",
        action="append",
        type=word,
        metavar="P",
        help=f"a required profile, repeatable (default: {CORE}); {ALL} is core and every claimed feature; "
        "own is your own model and cases",
    )
    add("--device", type=word, metavar="D", help="the device type that the run must have used")
    add("--backend", type=word, metavar="B", help="the backend that the run must have used")
    add("--min-devices", type=whole_number, metavar="N", help="the fewest devices that the run may have had")
    add("--spec", type=whole_number, metavar="N", help="the version of the spec that the run must have used")
    add("--expect", type=Path, metavar="FILE", help="demand the verdicts of this expectations file")
    add(
        "--require-declared-refusals",
        action="store_true",
        help="reject undeclared refusals, which may be crashes",
    )
    add("--allow-shared-devices", action="store_true", help="accept ranks that shared a device")
    add("--allow-few-devices", action="store_true", help="accept shared devices and cases that need more")
    add("--annotate", action="store_true", help="also print annotations for a GitHub job")
    add("--allow-redirected-cuda", action="store_true", help="accept torch.cuda standing for another device")


def run(args: argparse.Namespace) -> int:
    report = read_merged(args.reports)
    profiles = args.profile or [SCRIPT if report.run.script else CORE]
    demands = Demands(
        profiles=tuple(name.strip() for names in profiles for name in names.split(",")),
        spec=args.spec,
        require_declared_refusals=args.require_declared_refusals,
        device=args.device,
        backend=args.backend,
        min_devices=args.min_devices,
        expectations=load_expectations(args.expect) if args.expect else None,
        allow_shared_devices=args.allow_shared_devices,
        allow_few_devices=args.allow_few_devices,
        allow_redirected_cuda=args.allow_redirected_cuda,
    )
    decision = decide(report, demands)
    print_lines(annotated(decision) if args.annotate else decision.lines())
    return decision.exit_code
