"""Clipping by the norm of all gradients. Each step's returned norm is compared with the oracle's."""

import math
from typing import Any

import torch

from fsdp_conformance import PLAIN_SGD, Clip, FSDPTest, PerRank, Precision, Units, conforms, grid, recipe
from fsdp_conformance.models import MLP, Spiked, Stack, TiedLM

TIGHT, LOOSE = 0.25, 1000.0

SITUATIONS: dict[str, dict[str, Any]] = {
    "one_unit": {"units": Units.ROOT},
    "frozen_unit": {"frozen": ("blocks.1",)},
    "mixed_precision": {"precision": Precision(torch.bfloat16)},
    "loss_scaling": {"precision": Precision(torch.float16), "loss_scale": 256.0},
    "unsharded_replicas": {"replicas": 3},
}


class TestClipping(FSDPTest):
    world_size = 3

    @grid(norm=(1, 2), world_size=(1, 2, 3, 4))
    @conforms("clipping.norm")
    def test_above_the_limit(self, norm: int) -> None:
        self.start(MLP, clip=Clip(TIGHT, norm)).train(2)

    @grid(norm=(1, 2))
    @conforms("clipping.norm")
    def test_below_the_limit(self, norm: int) -> None:
        self.start(MLP, clip=Clip(LOOSE, norm)).train(2)

    @conforms("clipping.norm")
    def test_limit_between_a_shards_norm_and_the_whole(self) -> None:
        """The weights sweep the norm across the limit, so that some ranks would not clip by themselves."""
        trial = self.start(MLP, clip=Clip(1.0))
        for weight in (0.1, 0.2, 0.3, 0.45, 0.7):
            trial.train(1, weight=weight)

    @conforms("clipping.norm")
    def test_norm_below_the_guard_against_zero(self) -> None:
        """The norm is about 1e-8, and what is added to it before the division is usually 1e-6."""
        setup = {"optimizer": recipe(torch.optim.SGD, lr=2e6), "precision": Precision()}  # not in float16
        self.start(MLP, clip=Clip(TIGHT), **setup).train(2, weight=1e-8)

    @grid(situation=SITUATIONS)
    @conforms("clipping.norm")
    def test_with(self, situation: str) -> None:
        self.start(MLP, clip=Clip(TIGHT), **SITUATIONS[situation]).train(2, syncs=(True, True))

    @grid(norm=(1, 2), world_size=(4,))
    @conforms("clipping.norm")
    def test_ranks_with_no_gradients(self, norm: int) -> None:
        self.start(lambda: Stack((2, 1, 1), bias=False), clip=Clip(0.01, norm)).train(2)

    @conforms("clipping.norm")
    def test_tied_weight_counts_once(self) -> None:
        self.start(TiedLM, clip=Clip(TIGHT)).train(2)

    @conforms("clipping.norm")
    def test_unused_unit(self) -> None:
        trial = self.start(MLP, clip=Clip(TIGHT), optimizer=PLAIN_SGD)
        trial.train(1)
        trial.train(1, route=(0, 2))

    @grid([{"shards": "filled", "world_size": 3}, {"shards": "empty", "world_size": 4}])
    @conforms("clipping.infinity-norm")
    def test_infinity_norm(self, shards: str, trigger: bool) -> None:
        widths = (5, 7, 11) if shards == "filled" else (2, 1, 1)
        self.start(lambda: Stack(widths), clip=Clip(0.01, math.inf if trigger else 2)).train(3)

    @grid([{"value": "inf", "element": 0}, {"value": "nan", "element": 4}])
    @conforms("clipping.non-finite")
    def test_non_finite_norm(self, value: str, element: int) -> None:
        drive = self.drive(Spiked, clip=Clip(TIGHT))
        drive.accumulate(spike=PerRank(lambda rank: float(value) if rank == 1 else 0.0), element=element)
        norms = self.exchange(float(drive.step()))
        self.assertFalse(any(map(math.isfinite, norms)), f"the ranks' norms are {norms}")

    @grid(value=("inf", "nan"))
    @conforms("clipping.error-if-nonfinite")
    def test_error_if_nonfinite(self, value: str) -> None:
        drive = self.drive(Spiked, clip=Clip(TIGHT, error_if_nonfinite=True))
        drive.train(1)
        before = drive.state()
        drive.accumulate(spike=PerRank(lambda rank: float(value) if rank == 1 else 0.0))
        with self.must_raise("clipping a non-finite gradient"):
            drive.step()
        self.compare.identical("weight", drive.state(), before)
