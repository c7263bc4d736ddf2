"""`fsdp-conformance probe`: where `sim`'s model and a real device differ."""

import argparse
import os
from unittest import mock

from fsdp_conformance.cli.arguments import print_lines, word
from fsdp_conformance.probes.survey import survey
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.render.terminal import table
from fsdp_conformance.report.text import count
from fsdp_conformance.sim.names import DEFERRED_VARIABLE
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import DEFAULT_ADAPTER, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit codes: 0 no difference, 1 some, 2 the probes could not run."
    add = parser.add_argument
    add(
        "--fsdp-device",
        type=word,
        default="cuda",
        metavar="TYPE",
        help="default: cuda; sim is its deferred mode",
    )
    add("--fsdp-backend", type=word, metavar="NAME", help="as for `run`")
    add("--fsdp-impl", default=DEFAULT_ADAPTER, metavar="NAME", help="an adapter that has the device's hooks")
    add("--all", action="store_true", help="also list the probes that agree")


def run(args: argparse.Namespace) -> int:
    # With one rank NCCL skips most of its work, so on one GPU two ranks share it.
    shared_backend = (args.fsdp_backend or "nccl") if args.fsdp_device == "cuda" else None
    settings = Settings(args.fsdp_impl, args.fsdp_device, args.fsdp_backend, shared_backend=shared_backend)
    with _runner(settings, deferred=True) as runner:
        machine = runner.machine
        if not runner.device_count:
            raise SetupError(f"{machine.device} has no streams. Name an accelerator with --fsdp-device.")
        name = f"{machine.device} ({machine.device_name})"
        world_size = 2 if runner.device_count > 1 or machine.shared_backend == machine.backend else 1
        real = survey(runner, world_size)
    with _runner(Settings(device="sim"), deferred=False) as runner:
        modelled = survey(runner, world_size)
    ranks = count(world_size, "rank")
    differing = [probe for probe in modelled if modelled[probe] != real[probe]]
    rows = [[probe, modelled[probe], real[probe]] for probe in (modelled if args.all else differing)]
    print_lines([*table([["probe", "sim", name], *rows]), ""] if rows else [])
    print_lines([f"{len(differing)} of {len(modelled)} probes differ between sim and {name}, on {ranks}."])
    if world_size == 1:
        print_lines(["With one rank a backend may skip work. Use two devices to test collectives."])
    return int(bool(differing))


def _runner(settings: Settings, deferred: bool) -> Runner:
    with mock.patch.dict(os.environ, {DEFERRED_VARIABLE: str(int(deferred))}):
        return Runner(settings)
