"""`fsdp-conformance fuzz`."""

import argparse
import itertools
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from fsdp_conformance.cli.arguments import add_engine_arguments, positive_number, whole_number
from fsdp_conformance.cli.progress import sigterm_interrupts
from fsdp_conformance.plugin.run_info import describe_run
from fsdp_conformance.programs.program import Program
from fsdp_conformance.programs.source import write_source
from fsdp_conformance.ranks.fuzzing import FailingProgram, Search, draw_programs
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.expectations import load_expectations
from fsdp_conformance.report.pace import Pace
from fsdp_conformance.report.wording import gist
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import Settings

_MINUTES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)
    add = parser.add_argument
    add("--fsdp-seed", type=int, default=0, metavar="N", help="decides what is drawn (default: 0)")
    add("--fsdp-timeout", type=positive_number, default=30, metavar="SECONDS", help="for one program")
    add("--fsdp-expect", type=Path, metavar="FILE", help="the causes that this file allows are no findings")
    add("--fsdp-with", default="", metavar="CHOICES", help="choices that every program makes")
    add("--minutes", type=positive_number, metavar="N", help=f"how long to search (default: {_MINUTES})")
    add("--examples", type=whole_number, metavar="N", help="stop after this many programs, if that is sooner")
    add("--findings", type=whole_number, metavar="N", help="stop after this many findings")
    add("--program", metavar="CHOICES", help='run only this one, such as "clip=two mesh=three"')
    add("--output", type=Path, default=Path("fuzz-findings"), metavar="DIR", help="where test files go")


def run(args: argparse.Namespace) -> int:
    given = None if args.program is None else Program.parse(args.program)
    if given is not None and (args.minutes or args.examples):
        raise SetupError(
            "--program runs one program, so --minutes and --examples have no effect. Leave them out."
        )
    seconds = 60 * (args.minutes or _MINUTES)
    _check_folder(args.output)
    expected = load_expectations(args.fsdp_expect) if args.fsdp_expect else None
    settings = Settings(
        args.fsdp_impl,
        args.fsdp_device,
        args.fsdp_backend,
        args.fsdp_timeout,
        args.fsdp_seed,
        given_choices=str(Program.parse(args.fsdp_with)),
        known_causes=expected.causes if expected else (),
    )
    with sigterm_interrupts(), Runner(settings) as runner:
        print(
            f"Fuzzing {runner.machine.adapter_name} on {runner.machine.device}, seed {settings.seed}.",
            flush=True,
        )
        drawn = itertools.islice(draw_programs(runner), args.examples)
        programs = _with_time_left(drawn, args.examples, seconds) if given is None else iter([given])
        known = expected and expected.for_run(describe_run(runner))
        search = Search(runner, programs, seconds=seconds, known=known)
        files = []
        try:
            for finding in itertools.islice(search.findings(), args.findings):
                files.append(file := _write(finding, runner, args.output))
                print(
                    f"{file}: {finding.program}: {finding.result.verdict}: {gist(finding.result)}", flush=True
                )
        finally:
            tally = ", ".join(f"{count} {verdict}" for verdict, count in search.verdicts.most_common())
            print(f"{search.verdicts.total()} programs ({tally}); {len(files)} finding(s).")
    if not any(verdict.is_judged for verdict in search.verdicts):
        raise SetupError("No program was judged. Run `fsdp-conformance run --fsdp-profile core` to see why.")
    return 1 if files else 0


def _with_time_left(programs: Iterator[Program], total: int | None, seconds: float) -> Iterator[Program]:
    pace = Pace(total, "programs", most_seconds=seconds)
    for done, program in enumerate(programs):
        if line := pace.line_if_due(done):
            print(line, file=sys.stderr, flush=True)
        yield program


def _write(finding: FailingProgram, runner: Runner, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    file = next(path for n in itertools.count(1) if not (path := folder / f"test_finding_{n}.py").exists())
    command = shlex.join(
        ["pytest", str(file), "--fsdp-impl", runner.settings.adapter, "--fsdp-device", runner.machine.device]
    )
    message = "".join(filter(str.isprintable, finding.result.message.splitlines()[0][:300]))
    file.write_text(
        write_source(finding.program, f"Repeat with: {command}\n\n{finding.result.verdict}: {message}"),
        "utf-8",
    )
    return file


def _check_folder(folder: Path) -> None:
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(
            f"Cannot write findings to {folder}: {error.strerror}. Choose another --output."
        ) from None
    if not existed:
        folder.rmdir()
