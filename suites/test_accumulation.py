"""Several microbatches make one step."""

from typing import Any

import torch

from fsdp_conformance import PLAIN_SGD, UNIT_SGD, Feature, FSDPTest, Precision, Units, conforms, grid
from fsdp_conformance.models import MLP, Experts, Summed

BF16_SUMMED_IN_FP32 = Precision(param=torch.bfloat16, reduce=torch.float32)


def syncs_of(pattern: str) -> list[bool]:
    """ "l" is a microbatch whose gradients stay local, "s" one that syncs."""
    return [letter == "s" for letter in pattern]


class TestAccumulation(FSDPTest):
    @grid(units=(Units.ROOT, Units.NESTED), world_size=(1, 3))
    @conforms("accumulation.synced")
    def test_synced(self, units: Units) -> None:
        self.start(MLP, units=units).train(2, syncs=syncs_of("sss"))

    @conforms("accumulation.synced")
    def test_count_changes_between_steps(self) -> None:
        trial = self.start(MLP)
        for count in (1, 5, 2):
            trial.train(1, syncs=[True] * count)

    @conforms("accumulation.synced")
    def test_two_backwards_without_zeroing(self) -> None:
        trial = self.start(MLP)
        trial.accumulate(last=False)
        if Feature.FULL_GRADS in trial.adapter.features:  # The update shows them to any adapter.
            trial.check_gradients()
        trial.train(1)

    @grid(set_to_none=(True, False), world_size=(1, 3))
    @conforms("accumulation.zeroing")
    def test_zeroing(self, set_to_none: bool) -> None:
        trial = self.start(MLP)
        for _ in range(3):
            trial.accumulate()
            trial.step(zero=False)
            trial.zero_grad(set_to_none=set_to_none)
        trial.check_weights()

    @grid(set_to_none=(True, False))
    @conforms("accumulation.zeroing")
    def test_discarded_backward(self, set_to_none: bool) -> None:
        trial = self.start(MLP)
        for _ in range(2):
            trial.accumulate()
            trial.zero_grad(set_to_none=set_to_none)
            trial.train(1)

    @grid(
        [
            {"pattern": p, "world_size": n}
            for p, n in (("ls", 1), ("llls", 3), ("sls", 2), ("lsls", 2), ("lss", 4))
        ]
    )
    @conforms("accumulation.no-sync")
    def test_without_sync(self, pattern: str) -> None:
        self.start(MLP).train(2, syncs=syncs_of(pattern))

    @grid(pattern=("lls", "sls"))
    @conforms("accumulation.no-sync")
    def test_without_sync_or_resharding(self, pattern: str) -> None:
        self.start(MLP, reshard_after_forward=False).train(3, syncs=syncs_of(pattern))

    @grid(pattern=("lls", "sls"))
    @conforms("accumulation.no-sync")
    def test_without_sync_in_mixed_precision(self, pattern: str) -> None:
        self.start(MLP, precision=Precision(torch.bfloat16)).train(2, syncs=syncs_of(pattern))

    @conforms("accumulation.no-sync")
    def test_zeroed_gradients_then_no_sync(self) -> None:
        trial = self.start(MLP)
        for _ in range(3):
            trial.accumulate_all(syncs_of("ls"))
            trial.step(zero=False)
            trial.zero_grad(set_to_none=False)
        trial.check_weights()

    @grid(sync=(True, False), skipped=("unit", "parameters"))
    @conforms("control_flow.unused")
    def test_part_used_only_in_the_first_microbatch(self, sync: bool, skipped: str) -> None:
        first: dict[str, Any] = {} if skipped == "unit" else {"expert": 1}
        second: dict[str, Any] = {"route": (0, 2)} if skipped == "unit" else {"expert": 0}
        trial = self.start(MLP if skipped == "unit" else Experts, optimizer=PLAIN_SGD)
        for _ in range(2):
            trial.accumulate(last=False, sync=sync, **first)
            trial.train(1, **second)

    def check_sum_is_exact(self, sync: bool) -> None:
        drive = self.drive(Summed, precision=BF16_SUMMED_IN_FP32, optimizer=UNIT_SGD)
        drive.accumulate(last=False, sync=sync, weight=512.0)
        drive.accumulate(last=False, sync=sync)
        drive.train(1)
        drive.check_all_weights_equal(-514)

    @grid(world_size=(1, 2))
    @conforms("accumulation.reduce-dtype")
    def test_synced_sum_is_exact(self) -> None:
        self.check_sum_is_exact(sync=True)

    @conforms("accumulation.local-dtype")
    def test_local_sum_is_exact(self) -> None:
        self.check_sum_is_exact(sync=False)
