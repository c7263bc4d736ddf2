"""`fsdp-conformance estimate`: whether an unedited training script fits its GPUs."""

import argparse
import os
import shlex
import signal
import sys
import time
from pathlib import Path

from fsdp_conformance.check.interruption import Interruption
from fsdp_conformance.check.launch.lines import Launch
from fsdp_conformance.check.launch.sizes import Room, Sizes
from fsdp_conformance.check.records import Job
from fsdp_conformance.check.rules import Waivers
from fsdp_conformance.check.secrets import Secrets
from fsdp_conformance.cli import check_options
from fsdp_conformance.cli.arguments import positive_number, print_lines, whole_number
from fsdp_conformance.estimate import rendering
from fsdp_conformance.estimate.records import GIB, Estimate, Outcome, Request
from fsdp_conformance.ranks.capacity import available_memory
from fsdp_conformance.ranks.node import LOOPBACK, rank_environment
from fsdp_conformance.ranks.processes import imports_frozen
from fsdp_conformance.report.files import write_json, write_text
from fsdp_conformance.sandbox.sandbox import Permissions, Sandbox
from fsdp_conformance.sandbox.scratch import scratch_folder
from fsdp_conformance.sim.names import DEVICE_COUNT, DEVICE_TYPE
from fsdp_conformance.spec.errors import INTERRUPTED, SetupError

_DEFAULT_REPORT = Path("reports", "estimate")
_EXIT_CODES = {Outcome.FITS: 0, Outcome.DOES_NOT_FIT: 1, Outcome.UNKNOWN: 2}
_LARGEST_GIB = 2**30


def run_estimate(words: list[str]) -> int:
    environment = rank_environment(LOOPBACK)  # before anything imports torch
    os.environ.clear()
    os.environ.update(environment)
    try:
        return _run(check_options.parse(words, _parser()), words)
    except SetupError as error:
        raise SetupError(rendering.in_own_words(str(error))) from None


def _run(args: argparse.Namespace, words: list[str]) -> int:
    request = Request(args.device_memory, args.allowance, args.steps, args.ranks, args.host_memory)
    command = shlex.join(
        ["fsdp-conformance", "estimate", *map(Secrets(words, [os.environ]).mask_word, words)]
    )
    estimate = Estimate(command, request.device_bytes, host_memory_bytes=request.host_bytes)
    # First of all, so that an earlier answer is not taken for this one's.
    _write(Estimate(command, request.device_bytes, error="The estimate did not finish."), args)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # that is how CI cancels a job
    started = time.monotonic()
    with scratch_folder() as scratch:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(scratch / "shared" / "inductor"))
        was_interrupted = _estimate(estimate, args, words, request, scratch)
    estimate.seconds = round(time.monotonic() - started, 1)
    _write(estimate, args)
    page = args.fsdp_report / "report.html"
    print_lines([*rendering.terminal_lines(estimate), f"{rendering.headline(estimate)}; see {page}"])
    return INTERRUPTED if was_interrupted else _EXIT_CODES[estimate.verdict]


def _estimate(
    estimate: Estimate, args: argparse.Namespace, words: list[str], request: Request, scratch: Path
) -> bool:
    """Returns whether a signal ended it."""
    sandbox = Sandbox(scratch, Permissions(network=args.allow_network), args.line.words)
    with imports_frozen():  # these import torch, which a mistake in the options should not wait for
        from fsdp_conformance.estimate.estimation import fill_in, prepare
        from fsdp_conformance.estimate.runner import EstimateRunner

        prepare(request.device_bytes, _say)
    _say(f"running the script {sandbox.description}")
    per_node = args.nproc_per_node or DEVICE_COUNT
    job = Job(
        line=args.line,
        room=Room(per_node, per_node=per_node),
        steps=1,
        goes_on=False,
        seconds=0,
        seed=0,
        timeout=args.timeout,
        max_memory=args.max_memory or 0.8 * available_memory(),
        waivers=Waivers(),
        scratch=sandbox.shared,
        device=DEVICE_TYPE,
    )
    override = Sizes(0, 0) if isinstance(args.line, Launch) else Sizes(args.nnodes, args.nproc_per_node)
    with Interruption() as interruption:
        runner = EstimateRunner(sandbox, _say, interruption, None, request=request, override=override)
        fill_in(estimate, job, runner, words)
    return interruption.is_requested


def _write(estimate: Estimate, args: argparse.Namespace) -> None:
    write_text(args.fsdp_report / "report.html", rendering.render_html(estimate))
    write_json(args.fsdp_report / "estimate.json", estimate)
    # A pipe, such as /dev/stdout, gets only the final answer.
    if args.json and (estimate.seconds or args.json.is_file() or not args.json.exists()):
        write_json(args.json, estimate)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fsdp-conformance estimate",
        check_options.USAGE,
        "Run an unedited training script at full size without data, and say whether it fits its GPUs.",
        "Exit codes: 0 it fits, 1 it does not, 2 could not tell.",
        allow_abbrev=False,
    )
    check_options.add_launch_arguments(parser, per_node=DEVICE_COUNT)
    add = parser.add_argument
    add("--device-memory", type=_size, default=80 * GIB, metavar="GIB", help="of one GPU (default: 80)")
    add("--host-memory", type=_size, metavar="GIB", help="of one node (default: reported, and not judged)")
    add(
        "--allowance",
        type=_size_or_zero,
        metavar="GIB",
        help="for what is not modelled (default: by the groups)",
    )
    add("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    add("--fsdp-report", type=Path, default=_DEFAULT_REPORT, metavar="DIR", help="default: %(default)s")
    add("--steps", type=whole_number, metavar="K", help="before the loops are cut short (default: 2 to 30)")
    add("--ranks", type=_ranks, metavar="R,...", help="the ranks to run beside 0 (default: the last)")
    add("--timeout", type=positive_number, default=600.0, metavar="S", help="for one step (default: 600)")
    add(
        "--max-memory", type=_size, metavar="GIB", help="of this machine (default: 80%% of what is available)"
    )
    add("--allow-network", action="store_true", help="let the run reach any address")
    return parser


def _size(text: str) -> int:
    if (number := positive_number(text)) > _LARGEST_GIB:
        raise argparse.ArgumentTypeError(f"{text} is too large. Give it in GiB")
    return max(1, round(number * GIB))


def _size_or_zero(text: str) -> int:
    return _size(text) if float(text) else 0


def _ranks(text: str) -> tuple[int, ...]:
    if not all(each.strip().isdecimal() for each in text.split(",")):
        raise argparse.ArgumentTypeError(f"must be ranks with commas between them, such as 0,8, not {text!r}")
    return tuple(map(int, text.split(",")))


def _say(line: str) -> None:
    print(f"fsdp-conformance: {line}", file=sys.stderr, flush=True)
