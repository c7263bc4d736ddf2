"""`fsdp-conformance doctor`: what this machine can judge, and how to get the rest."""

import argparse
import textwrap
from collections import Counter
from collections.abc import Iterator

from fsdp_conformance.adapters.registry import BUNDLED, known_adapters
from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.cli.arguments import add_engine_arguments
from fsdp_conformance.plugin.preflight import preflight
from fsdp_conformance.plugin.run_info import describe_run
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.render.terminal import explain, header_lines
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.job import Mode
from fsdp_conformance.trial.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with Runner(Settings(args.fsdp_impl, args.fsdp_device, args.fsdp_backend)) as runner:
        print("\n".join(header_lines(describe_run(runner))))
        check, fault = preflight(runner)
        works = check.verdict is Verdict.PASS
        print(
            f"\n{'Two ranks' if check.world_size == 2 else 'The ranks'} started and trained a step."
            if works
            else f"\nA first step failed:\n{explain(check, {})}\n{fault}".rstrip()
        )
        print("", *_coverage(runner), "", textwrap.fill(_device_advice(runner), 100), "", sep="\n")
        print(*_adapters(), sep="\n")
    return 0 if works else 1


def _coverage(runner: Runner) -> Iterator[str]:
    cases = suite_cases()
    obstacles = Counter(obstacle for case in cases if (obstacle := runner.obstacle(case)))
    yield f"This machine can run {len(cases) - obstacles.total()} of the {len(cases)} cases."
    for (verdict, reason), count in obstacles.most_common():
        yield f"  {count:4} {verdict}: {reason}"


def _device_advice(runner: Runner) -> str:
    machine, count = runner.machine, runner.device_count
    if machine.device == "cpu":
        return (
            "Offload, memory, streams and backend cases need an accelerator. `sim` is one, and needs only "
            "a C++20 compiler (Debian: apt-get install g++) and --fsdp-device auto or sim."
        )
    if machine.device == "sim":
        return (
            "`sim` models a GPU's memory and stream rules. Real kernels, NCCL and timing need hardware: "
            "on a machine that has it, run with --fsdp-device cuda, or your own device type."
        )
    largest = max(case.world_size for case in suite_cases() if case.mode is Mode.PROCESS)
    if machine.is_exclusive:
        return (
            "Each device takes one process at a time, so worlds of more ranks than devices cannot run. "
            "On NVIDIA's, `nvidia-smi -c DEFAULT` lifts that."
        )
    if count < largest:
        return (
            f"Worlds of more than {count} rank(s) share devices over {machine.shared_backend}, which "
            f"`gate` accepts only with --allow-few-devices. {largest} devices are enough for every case."
        )
    return "Races are looked for with injected delays. A run with --fsdp-device sim checks them exactly."


def _adapters() -> Iterator[str]:
    yield "Adapters:"
    for name in sorted(known_adapters()):
        bundled = BUNDLED.get(name)
        yield f"  {name}: {bundled.install if bundled and bundled.missing else 'ready'}"
