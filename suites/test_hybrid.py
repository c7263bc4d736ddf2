"""Meshes other than all ranks in a row. Reading the state also checks that replicas agree bit for bit."""

from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_conformance import (
    ADAMW,
    PLAIN_SGD,
    UNIT_SGD,
    Checkpoint,
    Clip,
    Feature,
    Format,
    FSDPTest,
    Model,
    PerRank,
    Precision,
    check_optimizer_state,
    conforms,
    floats,
    grid,
    needs_features,
)
from fsdp_conformance.models import MLP, Block, Buffered, LongContext, Summed

BF16 = torch.bfloat16
#: name -> (setup, arguments of `train`)
COMPANIONS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "accumulation": ({}, {"syncs": (True, True, True)}),
    "no_sync": ({}, {"syncs": (False, True, False, True)}),
    "no_reshard": ({"reshard_after_forward": False}, {}),
    "clipping": ({"clip": Clip(0.25)}, {}),
    "bfloat16": ({"precision": Precision(BF16)}, {"syncs": (True, True)}),
    "float16": ({"precision": Precision(torch.float16), "loss_scale": 64.0}, {}),
}
GROUPS = {"halves": ((0, 1), (2, 3)), "interleaved": ((0, 2), (1, 3)), "one_and_three": ((0,), (1, 2, 3))}


class Splittable(Model):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(8, 12) for _ in range(2))
        self.inputs = floats(4, 8)
        self.piece_widths: set[int] = set()

    def parallelize(self, mesh: DeviceMesh) -> None:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        for block in self.blocks:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
            block.get_submodule("down").register_forward_hook(self.note_piece)

    def note_piece(self, layer: Any, *_: object) -> None:
        self.piece_widths.add(layer.weight.to_local().shape[-1])

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks[1](self.blocks[0](x))


class Stage(Splittable):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(super().forward(x))


def stage_loss(output: Tensor, target: Tensor) -> Tensor:
    return (output - target).square().sum() / 8


def trained_alone(start: list[dict[str, Tensor]], batches: Tensor, dtype: torch.dtype) -> list[Any]:
    """Each stage's state, after one process has trained both on all pipelines' batches."""
    stages = nn.Sequential(Stage(), Stage()).to(dtype)
    for stage, state in zip(stages, start, strict=True):
        stage.load_state_dict(state)
    optimizer = PLAIN_SGD(list(stages.named_parameters()))
    for batch in batches.to(dtype):
        (stage_loss(stages(batch[:, 0]), batch[:, 1]) / len(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [stage.state_dict() for stage in stages]


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


class TestHybrid(FSDPTest):
    world_size = 4

    @grid(world_size=(1, 4, 6))
    @conforms("hybrid.parity")
    def test_every_factorisation(self) -> None:
        """Six ranks, because two by two cannot tell the dimensions apart."""
        self.run_subtests(
            {"replicas": divisors(self.world_size)},
            lambda replicas: self.start(lambda: MLP(depth=2), replicas=replicas).train(2),
        )

    @conforms("hybrid.parity")
    def test_replicas_compute_the_same_bits(self) -> None:
        drive = self.drive(MLP, replicas=2)
        drive.train(3)
        with torch.no_grad():
            outputs = self.exchange(drive.sharded(torch.ones(2, 7, device=self.device)).cpu())
        self.compare.identical("output on equal inputs", {"": outputs[self.rank]}, {"": outputs[0]})

    @grid(
        [{"companion": name, "replicas": 2} for name in COMPANIONS]
        + [{"companion": "no_sync", "replicas": 4}]
    )
    @conforms("hybrid.combined")
    def test_with(self, companion: str, replicas: int) -> None:
        setup, training = COMPANIONS[companion]
        self.start(lambda: MLP(depth=2), replicas=replicas, **setup).train(2, **training)

    @conforms("hybrid.combined")
    def test_both_reductions_use_the_reduce_dtype(self) -> None:
        drive = self.drive(Summed, replicas=2, precision=Precision(BF16, torch.float32), optimizer=UNIT_SGD)
        drive.train(1, weight=PerRank(lambda rank: 1.0 if rank else 512.0))
        drive.check_all_weights_equal(-515 / 4)

    @grid(groups=GROUPS)
    @conforms("hybrid.subgroups")
    def test_groups_train_apart(self, groups: str) -> None:
        self.start(Buffered, groups=GROUPS[groups]).train(2)

    @grid(setting=("clip", "broadcast"))
    @conforms("hybrid.subgroups")
    def test_setting_stays_in_the_group(self, setting: str) -> None:
        setup = {"clip": Clip(0.25)} if setting == "clip" else {"broadcast": True}
        self.start(MLP, groups=GROUPS["halves"], variant=self.rank // 2, **setup).train(1)

    @conforms("hybrid.subgroups")
    def test_groups_made_and_destroyed(self) -> None:
        for name in ("halves", "interleaved", "halves"):
            trial = self.start(lambda: MLP(depth=1), groups=GROUPS[name])
            trial.train(1)
            self.destroy_groups(trial)

    @grid(format=(Format.FULL_WITH_OPTIMIZER, Format.SHARDED))
    @conforms("hybrid.subgroup-state")
    def test_state_within_a_group(self, format: Format) -> None:
        trial = self.start(MLP, groups=GROUPS["halves"], optimizer=ADAMW)
        trial.train(1)
        if format is Format.FULL_WITH_OPTIMIZER:
            check_optimizer_state(trial)
        saved = Checkpoint.of(trial, format)
        trial.train(1)
        saved.restore(trial)
        trial.train(1)

    @grid(ways=divisors(4))
    @conforms("hybrid.tensor-parallel")
    def test_over_tensor_parallelism(self, ways: int) -> None:
        trial = self.start(Splittable, tensor_parallel=ways)
        trial.train(2)
        self.assertEqual(trial.model.piece_widths, {12 // ways}, "the widths of the last dimension's pieces")

    @conforms("hybrid.tensor-parallel")
    def test_clipping_over_tensor_parallelism(self) -> None:
        self.start(Splittable, tensor_parallel=2, clip=Clip(0.25)).train(2)

    def resume_over_tensor_parallelism(self, **setup: Any) -> None:
        first, second = (self.start(Splittable, tensor_parallel=2, variant=n, **setup) for n in range(2))
        first.train(1)
        Checkpoint.of(first, Format.SHARDED).restore(second)
        second.train(1)

    @conforms("checkpoint.resume")
    def test_checkpoint_over_tensor_parallelism(self) -> None:
        self.resume_over_tensor_parallelism()

    @conforms("checkpoint.resume")
    def test_checkpoint_of_weights_over_tensor_parallelism(self) -> None:
        """With no optimizer state, whose faults would hide those of the weights."""
        self.resume_over_tensor_parallelism(optimizer=PLAIN_SGD)

    @grid([{"ways": 2}, {"ways": 4}, {"ways": 2, "clips": True}])
    @conforms("hybrid.context-parallel")
    def test_over_context_parallelism(self, ways: int, clips: bool = False) -> None:
        self.start(LongContext, context_parallel=ways, clip=Clip(0.25) if clips else None).train(2)

    @grid(schedule=("GPipe", "1F1B"), reshard=(True, False))
    @conforms("hybrid.pipeline")
    @needs_features(Feature.SUBGROUPS)
    def test_pipeline(self, schedule: str, reshard: bool) -> None:
        """Two stages, each sharded over two ranks. Every rank's pipeline has data of its own."""
        from torch.distributed import pipelining

        index, lane = divmod(self.rank, 2)
        halves = {"groups": GROUPS["halves"], "reshard_after_forward": reshard}
        drive = self.drive(Stage, variant=index, optimizer=PLAIN_SGD, **halves)
        start = self.exchange(drive.state())[::2]
        link = [dist.new_group([first, first + 2]) for first in range(2)][lane]
        sample = torch.zeros(2, 8, device=self.device)
        stage = pipelining.PipelineStage(
            drive.sharded.module,
            index,
            2,
            self.device,
            sample.requires_grad_(index > 0),
            sample.detach().requires_grad_(),
            group=link,
        )
        pipeline = getattr(pipelining, f"Schedule{schedule}")(
            stage,
            4,
            lambda output, target: stage_loss(output, target) / drive.loss_divisor,
            scale_grads=False,
        )
        batches = torch.randn(2, 2, 2, 8, 8)  # by step, lane, and input or target
        # The schedules of torch 2.12 do not name their device here, which is no fault of an engine's.
        on_this_device = partial(torch.random.fork_rng, device_type=self.device.type)
        with mock.patch.object(torch.random, "fork_rng", on_this_device):
            for x, target in batches[:, lane].to(self.device):
                pipeline.step(target=target) if index else pipeline.step(x)
                drive.step()
        plain, exact = (
            trained_alone(start, batches, dtype)[index] for dtype in (torch.float32, torch.float64)
        )
        updates = [
            {n: t - start[index][n] for n, t in state.items()} for state in (drive.state(), plain, exact)
        ]
        self.compare.close("update of", updates[0], updates[1], updates[2], torch.float32)
