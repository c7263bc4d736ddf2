"""Backward passes that the caller finalizes, as pipeline schedules do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fsdp_conformance import Drive, FSDPTest, FullyShard, Precision, conforms, grid, needs_api, needs_devices
from fsdp_conformance.models import MLP, Stack

MANUAL = FullyShard(configure=lambda model: model.set_manual_backward_finalization(True))
SETUPS: dict[str, dict[str, Any]] = {
    "plain": {},
    "hybrid": {"replicas": 2},
    "offload": {"offload": True},
    "low": {"precision": Precision(torch.bfloat16, torch.float32)},
}


def microbatches_of_a_pipeline(drive: Drive) -> None:
    drive.model.set_reshard_after_backward(False)
    for _ in range(2):
        drive.accumulate(last=False, sync=False)
    drive.model.set_reshard_after_backward(True)


def finalize(model: Any, is_async: bool) -> None:
    if is_async:
        model.finalize_backward(async_op=True).wait()
    else:
        model.finalize_backward()


def outside_manual_mode(drive: Drive) -> Callable[[], object]:
    drive.model.finalize_backward()
    drive.model.set_manual_backward_finalization(False)
    return drive.model.finalize_backward


def before_the_wait(then: Callable[[Drive], object], drive: Drive) -> Callable[[], object]:
    drive.model.finalize_backward(async_op=True)
    return partial(then, drive)


def wait_after_a_reset(drive: Drive) -> Callable[[], object]:
    handle = drive.model.finalize_backward(async_op=True)
    drive.model.reset_iter_state()
    return handle.wait


#: name -> a function that, after a backward, leads up to the call that must raise, and returns it
MISUSES: dict[str, Callable[[Drive], Callable[[], object]]] = {
    "inner_unit": lambda drive: drive.model.layers[0].finalize_backward,
    "mode_of_an_inner_unit": lambda drive: partial(
        drive.model.layers[0].set_manual_backward_finalization, True
    ),
    "change_of_mode": lambda drive: partial(drive.model.set_manual_backward_finalization, False),
    "outside_manual_mode": outside_manual_mode,
    "forward_before_the_wait": partial(before_the_wait, Drive.forward),
    "twice_before_the_wait": partial(before_the_wait, lambda drive: drive.model.finalize_backward()),
    "wait_after_a_reset": wait_after_a_reset,
}


@needs_api("FSDPModule.finalize_backward")
class TestFinalization(FSDPTest):
    @grid(setup=SETUPS, is_async=(False, True), world_size=(4,))
    @conforms("finalization.deferred")
    def test_reduces_after_the_last_microbatch(self, setup: str, is_async: bool) -> None:
        trial = self.start(MLP, through=MANUAL, **SETUPS[setup])
        finalize(trial.model, is_async)  # Before any forward it does nothing.
        for _ in range(2):
            microbatches_of_a_pipeline(trial)
            with self.collectives(may_be_empty=True) as seen:
                finalize(trial.model, is_async)
            sharded = all(hasattr(parameter, "placements") for parameter in trial.model.parameters())
            self.assertEqual((sum(c.scatters_sums for c in seen), sharded), (len(trial.unit_names) + 1, True))
            trial.step()
        trial.check_weights()

    @grid(reshard=(False, True))
    @conforms("finalization.deferred")
    def test_next_forward(self, reshard: bool) -> None:
        drive = self.drive(Stack, through=MANUAL)
        microbatches_of_a_pipeline(drive)
        drive.model.set_reshard_after_backward(reshard)
        drive.model.finalize_backward()
        with self.collectives(may_be_empty=True) as seen:
            drive.forward()
        self.assertEqual(sum(c.kind == "all_gather" for c in seen), 2 if reshard else 0)

    @grid(last=(False, True))
    @conforms("finalization.deferred")
    def test_with_sync_and_back_to_automatic(self, last: bool) -> None:
        trial = self.start(MLP, through=MANUAL)
        trial.model.set_is_last_backward(last)
        trial.accumulate()
        handle = trial.model.finalize_backward(async_op=True)
        self.assertIsInstance(handle, self.api.GradientReductionHandle)
        handle.wait()
        handle.wait()
        trial.check_gradients()
        trial.step()
        trial.model.set_manual_backward_finalization(False)
        trial.model.set_is_last_backward(True)
        trial.train(1)

    @grid(setup=SETUPS, world_size=(4,))
    @conforms("finalization.deferred")
    @needs_devices(1)
    def test_timing(self, setup: str) -> None:
        def train(drive: Drive) -> None:
            drive.preload(6)
            for is_async in (True, False, True):
                microbatches_of_a_pipeline(drive)
                finalize(drive.model, is_async)
                drive.step()

        self.check_timing_independence(Stack, train, through=MANUAL, **SETUPS[setup])

    @grid(after=("backward", "start", "wait"))
    @conforms("finalization.overlap")
    @needs_devices(1)
    def test_computation_overtakes_the_reduction(self, after: str) -> None:
        drive = self.drive(partial(Stack, (8, 8)), through=MANUAL)
        drive.preload(1)

        def scenario(reduction: Callable[[], None], computation: Callable[[], None]) -> None:
            computes = {after: computation}
            drive.model.layers[0].set_all_reduce_hook(lambda _: reduction())
            drive.accumulate(sync=after == "backward", last=False, input_grad=True)
            computes.get("backward", bool)()
            handle = drive.model.finalize_backward(async_op=True)
            computes.get("start", bool)()
            handle.wait()
            computes.get("wait", bool)()

        self.assertEqual(self.overlaps(scenario), after != "wait")

    @grid(misuse=MISUSES)
    @conforms("finalization.misuse")
    def test_misuse(self, misuse: str) -> None:
        drive = self.drive(Stack, through=MANUAL)
        drive.accumulate()
        self.assertRaises(RuntimeError, MISUSES[misuse](drive))
        drive.model.reset_iter_state()
