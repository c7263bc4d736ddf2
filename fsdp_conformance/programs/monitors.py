"""What holds for any program: the oracle's results, no race, bounded traffic, and nothing left behind."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from fsdp_conformance.oracle.optimizers import PLAIN_SGD
from fsdp_conformance.oracle.workload import ModelFactory
from fsdp_conformance.programs.factors import CHOICES, WRAPPER
from fsdp_conformance.programs.loop import PASSES, ProgramLoop, batches_per_step, is_generated, on_its_stream
from fsdp_conformance.programs.model import ProgramModel
from fsdp_conformance.programs.program import Program
from fsdp_conformance.programs.round_trip import save
from fsdp_conformance.programs.setup import setup_for
from fsdp_conformance.spec.errors import HarnessError, Mismatch
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.trial.delays import check_with_delays
from fsdp_conformance.trial.drive import Drive
from fsdp_conformance.trial.phases import Phase, during
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.setup import Setup
from fsdp_conformance.trial.timing import race_checker
from fsdp_conformance.trial.trial import Trial


def run_program(rank: Rank, program: Program, closing: ExitStack, own: ModelFactory | None = None) -> None:
    """Beside the oracle, whose comparisons wait for the device; then again without it, for the monitors."""
    rank.ready_adapter()
    setup, model = setup_for(program, rank), own or partial(ProgramModel, program)
    if own is not None:  # Its parameters may go unused, with no gradient or a zero one.
        setup = replace(
            setup, prepare=lambda _: None, optimizer=setup.optimizer if program["optimizer"] else PLAIN_SGD
        )
    with on_its_stream(program, rank.device):
        _check_results(rank, program, model, setup, closing)
        closing.close()
        rank.refusal_checks.clear()
        if rank.job.oracle_only:
            return
        rank.notes.matched_oracle = True
        groups_before, checker = _groups_made(), race_checker(rank)
        with checker or nullcontext():
            closing.callback((drive := Drive(rank, model, setup)).close)
            _monitored(program, groups_before, drive)
            if checker:
                drive.state()
        closing.close()
        # Apart from the other monitors, which would take its copies of the collectives for a leak.
        has_streams = rank.device.type != "cpu" and Feature.STREAMS in rank.adapter.features
        if has_streams and not checker and not rank.stages_through_host:
            check_with_delays(rank, model, setup, partial(_two_steps, program), None)


def _two_steps(program: Program, drive: Drive) -> None:
    drive.preload(batches_per_step(program) * 2 + 8)
    (loop := ProgramLoop(program, drive)).begin()
    loop.step(1)


def _check_results(
    rank: Rank, program: Program, model: ModelFactory, setup: Setup, closing: ExitStack
) -> None:
    def start(variant: int) -> Trial:
        trial = Trial(rank, model, replace(setup, variant=variant))
        closing.callback(trial.close)
        return trial

    trial = start(0)
    with _blaming_equal_shards(program, trial), _computing_like_the_oracle(trial):
        ProgramLoop(program, trial).begin()
        restore = save(program, trial)
        if program["resume"]:
            (loop := ProgramLoop(program, trial := start(1))).add_schedule()
            loop.refreeze()
            restore(trial)
        elif program["checkpoint"]:
            ProgramLoop(program, trial).step(2)  # which the checkpoint then takes back
            restore(trial)
        ProgramLoop(program, trial).step(1)
        with during(Phase.READING):
            trial.check_weights()


@contextmanager
def _blaming_equal_shards(program: Program, trial: Trial) -> Iterator[None]:
    """The oracle starts from the implementation's own draw. Repeated rows can make that unfit to judge by."""
    weights = [tensor for name, tensor in trial.origin.items() if name.endswith("mix.weight")]
    try:
        yield
    except HarnessError:
        if program["start"] == "meta" and any(len(each.unique(dim=0)) < len(each) for each in weights):
            raise Mismatch("the ranks have initialised their shards with the same random numbers") from None
        raise


@contextmanager
def _computing_like_the_oracle(trial: Trial) -> Iterator[None]:
    """A layer that computes in a wider dtype than was asked for only comes closer to float64."""

    def watch(model: torch.nn.Module) -> list[set[torch.dtype]]:
        layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
        found: list[set[torch.dtype]] = [set() for _ in layers]
        for layer, seen in zip(layers, found, strict=True):
            layer.register_forward_hook(lambda _, __, output, seen=seen: seen.add(output.dtype))
        return found

    if not (trial.setup.low_dtypes and is_generated(trial)):
        yield
        return
    actual, due = watch(trial.model), watch(trial.oracles[0].model)
    yield
    for own, plain in zip(actual, due, strict=True):
        if not own <= plain:  # The oracle also runs the layers that only other ranks use.
            raise Mismatch(f"a layer computed in {sorted(map(str, own))}, not in {sorted(map(str, plain))}")


def _monitored(program: Program, groups_before: int, drive: Drive) -> None:
    _kept = drive.preload(batches_per_step(program) * 5 + 8)  # or memory would fall as they are used
    loop = ProgramLoop(program, drive, partial(_bounded_traffic, program, drive))
    loop.begin()
    groups = _groups_made()
    held = [_device_memory(drive)]
    has_settled = False
    for _ in range(4):  # What is allocated on first use stops growing.
        loop.step(1)
        held.append(_device_memory(drive, enough=held[-1]))
        has_settled |= held[-1] <= held[-2]
        if all(drive.rank.exchange(has_settled)):  # or one rank would take a step more than another
            break
    if not has_settled:
        raise Mismatch(f"device memory grows with every step: {', '.join(map(str, held))} bytes")
    if _groups_made() > groups:
        raise Mismatch("every step makes new process groups")
    # Making one mesh counts as a group for each of its rows and columns.
    made, due = groups - groups_before, 2 * program.world_size
    if any(drive.rank.exchange(made > due)) and made > max(due, _groups_for_one_unit(program, drive.rank)):
        raise Mismatch(f"sharding {len(drive.unit_names) + 1} units made {made} process groups")


def _groups_for_one_unit(program: Program, rank: Rank) -> int:
    """A library may make any number of meshes for each model."""
    plain = program.keeping({"units=root", f"mesh={program['mesh']}"} & CHOICES.keys())
    before = _groups_made()
    drive = Drive(rank, partial(ProgramModel, plain), setup_for(plain, rank))
    drive.train(1)
    drive.close()
    return _groups_made() - before


def _groups_made() -> int:
    """PyTorch's counter leaves out the groups that only their members make, which get hashed names."""
    hashed = [name for name in dist.distributed_c10d._world.pg_names.values() if not name.isdecimal()]
    return dist.get_pg_count() + len(hashed)


def _device_memory(drive: Drive, enough: int = 0) -> int:
    """Without waiting for the device, which would hide races."""
    if drive.rank.device.type == "cpu" or Feature.BOUNDED_MEMORY not in drive.rank.adapter.features:
        return 0
    if (held := drive.rank.hooks.memory_allocated()) <= enough:  # Collecting could only lower it.
        return held
    time.sleep(0.005)  # Other threads need the interpreter's lock to drop what they have finished.
    gc.collect()
    return drive.rank.hooks.memory_allocated()


@contextmanager
def _bounded_traffic(program: Program, drive: Drive, sync: bool) -> Iterator[None]:
    with drive.rank.trace.window() as seen:
        yield
    # How often someone's own model runs each of its units is not known.
    if Feature.COMMUNICATION not in drive.rank.adapter.features or not is_generated(drive):
        return
    shard_group = drive.layout.mesh.get_group(drive.layout.mesh.ndim - 1)
    own = [
        c for c in seen if set(c.ranks) <= set(dist.get_process_group_ranks(shard_group)) and len(c.ranks) > 1
    ]
    layout = drive.layout
    for mesh in filter(None, (layout.context_mesh, layout.expert_mesh and layout.expert_mesh["expert"])):
        own = [c for c in own if list(c.ranks) != mesh.mesh.tolist()]  # the model's own traffic
    if not sync and (sums := [c for c in own if c.scatters_sums]):
        raise Mismatch(f"a microbatch without sync reduces gradients: {sums[0]}")
    passes = _passes_needed(program, drive)
    padded = sum(
        math.ceil(shape[0] / shard_group.size()) * shard_group.size() * math.prod(shape[1:])
        for shape in drive.parameter_shapes
    )
    bound = passes * padded * torch.float32.itemsize * (2 if program["tie"] else 1)
    if (gathered := sum(c.nbytes for c in own if c.kind in ("all_gather", "broadcast"))) > 1.1 * bound:
        raise Mismatch(
            f"a microbatch gathers {gathered} bytes, where {passes} passes over the model take {bound}"
        )


def _passes_needed(program: Program, drive: Drive) -> int:
    """How often a microbatch may gather each unit."""
    forwards, backwards = PASSES.get(program["passes"], (1, ((0,),)))
    passes = forwards + sum(map(len, backwards)) * (2 if _recomputing_may_gather(program, drive) else 1)
    # A wrong guess of what comes next may cost as much again.
    is_irregular = program["route"] or (program["unused"] and program["units"] == "every")
    guesses = program["prefetch"] in ("lists", "unshard") or (program["prefetch"] and program["passes"])
    return passes * (2 if is_irregular or guesses else 1)


def _recomputing_may_gather(program: Program, drive: Drive) -> bool:
    """Otherwise the gather for a unit's backward also serves its activation checkpointing."""
    if not program["recompute"]:
        return False
    if program["units"] not in ("", "root", "ends") or program["group"] or program["passes"]:
        return True
    if program["recompute"].endswith("inside"):  # No unit is called again.
        return False
    # Only `fully_shard` promises it for a unit that is called again.
    features = drive.rank.adapter.features
    is_promised = Feature.FSDP2_API in features and program.api(features) != WRAPPER
    return program["recompute"] in ("across", "reentrant") or not is_promised
