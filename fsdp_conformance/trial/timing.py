"""Finds results that depend on timing: with the device's race checker, or else by delaying its streams."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.errors import Mismatch, NotRun
from fsdp_conformance.oracle.comparison import Comparison
from fsdp_conformance.oracle.workload import ModelFactory
from fsdp_conformance.trial.drive import Drive
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.setup import Setup

Scenario = Callable[[Drive], object]
_RACES_SHOWN = 3


def check_timing_independence(
    rank: Rank, model: ModelFactory, setup: Setup, scenario: Scenario, adapter: Adapter | None = None
) -> None:
    play = partial(_play, rank, model, scenario, adapter)
    recording = rank.hooks.record_races()
    if recording is None:
        _check_with_delays(rank, setup, play)
        return
    with recording as log:
        play(setup)
    if not log.accesses:
        raise NotRun("the race checker saw no memory access")
    if log.races:
        shown = "\n\n".join(map(str, log.races[:_RACES_SHOWN]))
        raise Mismatch(f"{len(log.races)} race(s) on rank {rank.index}:\n{shown}")


def _check_with_delays(rank: Rank, setup: Setup, play: Callable[[Setup], dict[str, Tensor]]) -> None:
    """Slow compute lets communication run ahead of it, and slow communication the reverse."""

    def slow_compute(module: nn.Module) -> None:
        setup.prepare(module)
        for leaf in module.modules():
            if next(leaf.children(), None) is None:
                leaf.register_forward_pre_hook(lambda *_: rank.hooks.delay())
                leaf.register_forward_hook(delay_backward)

    def delay_backward(module: nn.Module, args: object, output: object) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(lambda _: rank.hooks.delay())

    compare = Comparison(rank.index, rank.notes)
    undisturbed = play(setup)
    delayed = play(replace(setup, prepare=slow_compute))
    compare.identical("with delayed compute, weight", delayed, undisturbed)
    rank.trace.around = rank.hooks.delay
    delayed = play(setup)
    rank.trace.around = None
    compare.identical("with delayed collectives, weight", delayed, undisturbed)


def _play(
    rank: Rank, model: ModelFactory, scenario: Scenario, adapter: Adapter | None, setup: Setup
) -> dict[str, Tensor]:
    drive = Drive(rank, model, setup, adapter)
    try:
        scenario(drive)
        return drive.state()
    finally:
        drive.close()
