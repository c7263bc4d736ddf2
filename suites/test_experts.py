"""Experts that are split between ranks, and sharded on a mesh of their own."""

from functools import partial
from typing import Any

import torch

from fsdp_conformance import (
    ADAMW,
    PLAIN_SGD,
    Checkpoint,
    Clip,
    Drive,
    Feature,
    Format,
    FSDPTest,
    Precision,
    conforms,
    grid,
    needs_devices,
    needs_features,
)
from fsdp_conformance.models import ExpertParallel

#: name -> (setup, arguments of `train`)
COMPANIONS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "accumulation": ({}, {"syncs": (True, True)}),
    "no_sync": ({}, {"syncs": (False, True)}),
    "bfloat16": ({"precision": Precision(torch.bfloat16)}, {}),
}


class TestExperts(FSDPTest):
    world_size = 4

    @grid(ways=(1, 2, 4))
    @conforms("experts.gradients")
    def test_training(self, ways: int) -> None:
        """With four ways, an expert's mesh has one rank, and nothing is reduced."""
        self.start(ExpertParallel, expert_parallel=ways).train(2)

    @grid(companion=COMPANIONS, ways=(2, 4))
    @conforms("experts.gradients")
    def test_with(self, companion: str, ways: int) -> None:
        setup, training = COMPANIONS[companion]
        self.start(ExpertParallel, expert_parallel=ways, **setup).train(1, **training)

    @conforms("experts.gradients")
    @needs_features(Feature.STREAMS)
    @needs_devices(1)
    def test_timing(self) -> None:
        def train(drive: Drive) -> None:
            drive.preload(2)
            drive.train(2)

        self.check_timing_independence(ExpertParallel, train, expert_parallel=2)

    @grid(norm=(1.0, 2.0))
    @conforms("experts.clipping")
    def test_clipping(self, norm: float) -> None:
        self.start(ExpertParallel, expert_parallel=2, clip=Clip(0.25, norm)).train(2)

    @grid(ways=(2, 4))
    @conforms("experts.checkpoint")
    def test_resume(self, ways: int) -> None:
        self.require(*[Feature.RESHARDING] * (ways != 2))
        start = partial(self.start, ExpertParallel, optimizer=ADAMW)
        first, second = start(expert_parallel=2), start(expert_parallel=ways, variant=1)
        first.train(1)
        Checkpoint.of(first, Format.SHARDED).restore(second)
        second.train(1)

    @conforms("experts.idle")
    def test_experts_with_no_tokens(self) -> None:
        """One expert is idle, then all those of a rank, then none."""
        trial = self.start(ExpertParallel, expert_parallel=2, optimizer=PLAIN_SGD)
        for busy in ((0, 1, 3), (2, 3), (0, 1, 2, 3)):
            trial.train(1, busy=busy)
