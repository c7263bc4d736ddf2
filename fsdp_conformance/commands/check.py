"""`fsdp-conformance check`: a verdict on an unedited training script."""

import argparse
import os
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

from fsdp_conformance.commands.arguments import positive_number, print_lines, whole_number, word
from fsdp_conformance.errors import INTERRUPTED, SetupError
from fsdp_conformance.ranks.capacity import available_memory
from fsdp_conformance.ranks.node import rank_environment
from fsdp_conformance.ranks.processes import imports_frozen
from fsdp_conformance.report.expectations import load_expectations, objected_ids
from fsdp_conformance.report.folder import prepare_folder
from fsdp_conformance.report.render.terminal import header_lines
from fsdp_conformance.report.storage import write_reports
from fsdp_conformance.report.text import count
from fsdp_conformance.results import Report
from fsdp_conformance.script.accelerate_config import launch_variables
from fsdp_conformance.script.interruption import Interruption
from fsdp_conformance.script.records import Job
from fsdp_conformance.script.rules import Waivers
from fsdp_conformance.spec.verdicts import Verdict

_MOST_RANKS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit codes: 0 checked and nothing found, 1 findings, 2 could not check."
    parser.allow_abbrev = False
    add = parser.add_argument
    add("--nproc-per-node", "--nproc_per_node", type=whole_number, default=2, metavar="N", help="default: 2")
    add("--steps", type=whole_number, default=8, metavar="K", help="stop after K steps (default: 8)")
    add("--waive", action="append", default=[], metavar="RULE[:NAMES]", help="set a rule aside; repeatable")
    add("--timeout", type=positive_number, default=120.0, metavar="S", help="of silence (default: 120)")
    add("--max-memory", type=positive_number, metavar="GIB", help="default: 80%% of what is available")
    add("--fsdp-impl", metavar="I", help="an adapter with PyTorch's API (default: PyTorch's own FSDP)")
    add("--fsdp-device", type=word, default="auto", metavar="D", help="auto, sim, cuda, cpu or another type")
    add("--fsdp-seed", type=int, default=0, metavar="N", help="for a script that sets no seed")
    add("--fsdp-report", type=Path, default=Path("reports", "check"), metavar="DIR", help="%(default)s")
    add("--fsdp-expect", type=Path, metavar="FILE", help="findings in this expectations file are accepted")
    add("--accelerate-config", type=Path, metavar="FILE", help="as for `accelerate launch --config_file`")
    add("--standalone", action="store_true", help="as for torchrun; it always is")
    add("--nnodes", choices=["1"], help="as for torchrun; the check runs on one machine")
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as for `python -m`")
    add("script", metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="the script's own arguments")


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    prepare_folder(args.fsdp_report)
    waivers = Waivers.parse(args.waive)
    expectations = load_expectations(args.fsdp_expect) if args.fsdp_expect else None
    _check_launch(args)
    max_memory = int(args.max_memory * 2**30 if args.max_memory else 0.8 * available_memory())
    environment = rank_environment("127.0.0.1")
    if args.accelerate_config:
        environment |= launch_variables(args.accelerate_config, args.nproc_per_node)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # that is how CI cancels a job

    with imports_frozen():  # these import torch, which the mistakes above should not wait for
        from fsdp_conformance.script.examination import examine
        from fsdp_conformance.script.preparation import prepare
        from fsdp_conformance.script.reporting import as_report, terminal_lines

        info, api = prepare(args.fsdp_impl, args.fsdp_device, args.nproc_per_node, args.fsdp_seed, _say)
    print_lines(header_lines(info))
    with (
        Interruption() as interruption,
        tempfile.TemporaryDirectory(prefix="fsdp-conformance-", ignore_cleanup_errors=True) as scratch,
    ):
        job = Job(
            target=args.script,
            is_module=args.module,
            arguments=tuple(args.arguments),
            world_size=args.nproc_per_node,
            steps=args.steps,
            seed=args.fsdp_seed,
            timeout=args.timeout,
            max_memory=max_memory,
            waivers=waivers,
            scratch=Path(scratch).resolve(),
            device=info.device,
            api_modules=api,
        )
        result = examine(job, _say, interruption)
        info.script = shlex.join(["fsdp-conformance", *_own_words()])
        info.selection = [f"--waive {text}" for text in waivers.words()]
        info.seconds = time.monotonic() - started
        report = as_report(result, job, info)
        report = expectations.applied_to_report(report) if expectations else report
        write_reports(report, args.fsdp_report)
    conclusion, code = _conclude(report, is_complete=not result.obstacle)
    print_lines([*terminal_lines(report, result), f"{conclusion}; see {args.fsdp_report / 'report.html'}"])
    return INTERRUPTED if result.was_interrupted else code


def _check_launch(args: argparse.Namespace) -> None:
    if not args.module and not Path(args.script).is_file():
        raise SetupError(f"{args.script}: no such file. For a module, write `-m {args.script}`.")
    if not 2 <= args.nproc_per_node <= _MOST_RANKS:
        raise SetupError(f"--nproc-per-node must be from 2 to {_MOST_RANKS}: one rank shards nothing.")


def _conclude(report: Report, *, is_complete: bool) -> tuple[str, int]:
    objected = objected_ids(report)
    if found := [case for case in report.cases if case.id in objected and case.verdict is not Verdict.ERROR]:
        return count(len(found), "finding"), 1
    return ("nothing found", 0) if is_complete else ("not checked", 2)


def _own_words() -> list[str]:
    return sys.argv[sys.argv.index("check") :] if "check" in sys.argv else ["check"]


def _say(line: str) -> None:
    print(f"fsdp-conformance: {line}", file=sys.stderr, flush=True)
