"""No result depends on how fast a stream runs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fsdp_conformance import (
    ADAMW,
    Clip,
    Drive,
    Feature,
    FSDPTest,
    Precision,
    Units,
    conforms,
    grid,
    needs_devices,
)
from fsdp_conformance.models import MLP, TensorParallel

BF16 = Precision(torch.bfloat16)
BF16_SUMMED_IN_FP32 = Precision(torch.bfloat16, torch.float32)
#: name -> (setup, which microbatches sync)
SITUATIONS: dict[str, tuple[dict[str, Any], tuple[bool, ...]]] = {
    "plain": ({}, (True,)),
    "no_reshard": ({"reshard_after_forward": False}, (True,)),
    "accumulation": ({}, (True, True)),
    "no_sync": ({}, (False, True)),
    "frozen": ({"frozen": ("blocks.1",)}, (True,)),
    "clipping": ({"clip": Clip(0.25), "optimizer": ADAMW}, (True,)),
    "mixed_precision": ({"precision": BF16}, (True,)),
    "mixed_precision_no_sync": ({"precision": BF16_SUMMED_IN_FP32}, (True, False, True)),
    "offload": ({"offload": True}, (True,)),
    "offload_accumulation": ({"offload": True}, (True, True)),
    "offload_mixed_precision": ({"offload": True, "precision": BF16}, (True,)),
}
HYBRID = ("plain", "accumulation", "mixed_precision", "offload")


class Recomputed(MLP):
    """A checkpointed unit that runs several times in each step."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        x = self.stem(x)
        for index in (0, 1, 0, 2, 0):
            x = checkpoint(self.blocks[index], x, use_reentrant=False)
        return self.head(x)


def train_and_evaluate(drive: Drive, syncs: tuple[bool, ...] = (True,)) -> None:
    drive.preload(4 * len(syncs) + 1)
    drive.train(3, syncs=syncs)
    drive.evaluate()
    drive.train(1, syncs=syncs)


@needs_devices(1)
class TestStreams(FSDPTest):
    @grid([{"situation": name} for name in SITUATIONS] + [{"situation": "plain", "world_size": 1}])
    @conforms("streams.ordered")
    def test_training(self, situation: str) -> None:
        setup, syncs = SITUATIONS[situation]
        self.check_timing_independence(MLP, partial(train_and_evaluate, syncs=syncs), **setup)

    @grid(situation=HYBRID, world_size=(4,))
    @conforms("streams.ordered")
    def test_hybrid(self, situation: str) -> None:
        setup, syncs = SITUATIONS[situation]
        self.check_timing_independence(MLP, partial(train_and_evaluate, syncs=syncs), replicas=2, **setup)

    @grid(world_size=(4,))
    @conforms("streams.ordered")
    def test_over_tensor_parallelism(self) -> None:
        self.check_timing_independence(TensorParallel, train_and_evaluate, tensor_parallel=2)

    @conforms("streams.ordered")
    def test_recomputed_unit_called_again(self) -> None:
        self.require(Feature.RECOMPUTE, Feature.TIED)
        self.check_timing_independence(Recomputed, train_and_evaluate)

    @conforms("streams.ordered")
    def test_prefetched_unit_is_skipped(self) -> None:
        def scenario(drive: Drive) -> None:
            drive.preload(4)
            for route in ((0, 1, 2), (0, 2), (2, 1, 0), (0, 1, 2)):
                drive.train(1, route=route)

        self.require(Feature.CONTROL_FLOW)
        self.check_timing_independence(MLP, scenario)

    @grid(situation=("plain", "offload"), route=("whole", "cut_short"))
    @conforms("streams.ordered")
    def test_evaluation_just_before_the_step(self, situation: str, route: str) -> None:
        """No backward comes between these gathers, needed or only prefetched, and the optimizer's writes."""

        def scenario(drive: Drive) -> None:
            drive.preload(4)
            for _ in range(2):
                drive.accumulate()
                drive.evaluate(route=(0, 1, 2) if route == "whole" else (0,))
                drive.step()

        self.require(Feature.CONTROL_FLOW)
        units = Units.EVERY_MODULE if route == "whole" else Units.NESTED  # the first leaves the root empty
        self.check_timing_independence(MLP, scenario, units=units, **SITUATIONS[situation][0])

    @conforms("streams.ordered")
    def test_reading_and_loading_between_steps(self) -> None:
        def scenario(drive: Drive) -> None:
            drive.preload(3)
            drive.train(1)
            state = drive.state()
            drive.train(1)
            drive.sharded.load_full_state(state)
            drive.train(1)

        self.require(Feature.LOAD_STATE)
        self.check_timing_independence(MLP, scenario)

    @grid(situation=("plain", "mixed_precision", "offload"))
    @conforms("streams.compute-stream")
    def test_another_compute_stream(self, situation: str) -> None:
        def scenario(drive: Drive) -> None:
            streams = torch.get_device_module(self.device)
            side = streams.Stream()
            side.wait_stream(streams.current_stream())
            with streams.stream(side):
                train_and_evaluate(drive)
            streams.current_stream().wait_stream(side)

        self.check_timing_independence(MLP, scenario, **SITUATIONS[situation][0])
