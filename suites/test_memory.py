"""Device memory, against bounds in terms of the model's own shape."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fsdp_conformance import Drive, FSDPTest, Precision, conforms, grid, needs_devices, recipe
from fsdp_conformance.models import Stack

WIDTH = 128
#: The bytes of one whole layer, which is one unit.
UNIT = WIDTH * WIDTH * 4
SHALLOW, DEEP = 6, 18
#: Whole units in flight. Forward: this one and the next, each with its gather buffer, and one spare.
#: Backward: also a gradient and two reduction buffers.
IN_FLIGHT = {"forward": 5, "backward": 8, "step": 2}
#: Without state, and one tensor at a time, so that the optimizer itself needs nothing.
LEAN_SGD = recipe(torch.optim.SGD, lr=0.01, foreach=False)

MODES: dict[str, dict[str, Any]] = {
    "plain": {},
    "mixed_precision": {"precision": Precision(torch.bfloat16)},
    "reduced_in_float32": {"precision": Precision(torch.bfloat16, torch.float32)},
    "hybrid": {"replicas": 2},
    "hybrid_in_mixed_precision": {"replicas": 2, "precision": Precision(torch.bfloat16)},
    "offload_in_mixed_precision": {"offload": True, "precision": Precision(torch.bfloat16)},
    "frozen": {},
    "offload": {"offload": True},
    "recompute": {},
    "accumulation": {},
    "no_grad": {},
}


class Recomputed(Stack):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False).tanh()
        return x


@dataclass
class Usage:
    """Bytes on the device, and for each phase its peak above the shards."""

    rest: int
    overhead: dict[str, int]


class MemoryCase(FSDPTest):
    world_size = 4

    def setUp(self) -> None:
        self.meter = self.memory_meter()

    def stack(self, mode: str, depth: int, *, unsharded: bool = False) -> Drive:
        kind = Recomputed if mode == "recompute" else Stack
        # The first layer trains, so that gradients must pass through all the frozen ones.
        frozen = tuple(f"layers.{index}" for index in range(1, depth)) if mode == "frozen" else ()
        make, setup = (self.drive_unsharded, {}) if unsharded else (self.drive, MODES[mode])
        return make(
            lambda: kind((WIDTH,) * (depth + 1), bias=False, rows=1),
            optimizer=LEAN_SGD,
            frozen=frozen,
            **setup,
        )

    def gradient_bytes(self, drive: Drive) -> int:
        """This rank's share of the gradients."""
        trainable = drive.model_bytes - UNIT * len(drive.setup.frozen)
        return trainable * (drive.setup.replicas or 1) // self.world_size


@needs_devices(1)
class TestPeaks(MemoryCase):
    def activations(self, mode: str, depth: int) -> int:
        plain = self.stack(mode, depth, unsharded=True)
        with self.meter.phase("plain PyTorch's forward") as phase, torch.set_grad_enabled(mode != "no_grad"):
            plain.forward()
        plain.close()
        return phase.peak - phase.before

    def measure(self, mode: str, depth: int) -> Usage:
        activations = self.activations(mode, depth)
        drive = self.stack(mode, depth)
        drive.train(1)
        rest, gradients = self.meter.on_device(), self.gradient_bytes(drive)
        if mode == "accumulation":
            drive.accumulate(last=False)
        with self.meter.phase(f"forward, {depth} layers") as phase, torch.set_grad_enabled(mode != "no_grad"):
            forward = drive.forward()
        overhead = {"forward": phase.peak - rest - activations - (gradients if mode == "accumulation" else 0)}
        if mode != "no_grad":
            with self.meter.phase(f"backward, {depth} layers") as phase:
                drive.backward(forward)
            overhead["backward"] = phase.peak - rest - activations - gradients
            del forward
            with self.meter.phase(f"step, {depth} layers") as phase:
                drive.step()
            overhead["step"] = phase.peak - rest - gradients
        drive.close()
        return Usage(rest, overhead)

    @grid(mode=MODES)
    @conforms("memory.peak", "memory.depth")
    def test_overhead(self, mode: str) -> None:
        shallow, deep = self.measure(mode, SHALLOW), self.measure(mode, DEEP)
        for phase, overhead in deep.overhead.items():
            rounding = self.meter.rounding(2 * DEEP)
            self.meter.check(
                f"{phase}'s overhead", overhead, IN_FLIGHT[phase] * UNIT + rounding, above=deep.rest
            )
            before = max(shallow.overhead[phase], 0)
            what = f"growth of {phase}'s overhead from {SHALLOW} to {DEEP} layers"
            self.meter.check(what, overhead - before, UNIT + rounding, above=deep.rest + before)

    @grid(mode=MODES)
    @conforms("memory.at-rest")
    def test_at_rest(self, mode: str) -> None:
        drive = self.stack(mode, DEEP)
        start, shards = (
            self.meter.on_device(),
            drive.model_bytes * (drive.setup.replicas or 1) / self.world_size,
        )
        # An engine may set aside a master copy and a gradient buffer beside each shard.
        self.meter.check("held after sharding", start, 3 * shards + UNIT)
        drive.accumulate_all((True, True) if mode == "accumulation" else (True,))
        drive.step(zero=False)  # every engine now holds its gradients, whenever it allocates them
        if mode == "no_grad":
            drive.evaluate()
        due = start + (0 if drive.setup.offload else self.gradient_bytes(drive))
        self.meter.check(
            "held between steps, beyond the shards", self.meter.on_device() - due, 2 * UNIT, above=due
        )


class TestLifetime(MemoryCase):
    """These count tensors on the host too, and so run on any device."""

    world_size = 2

    @grid(mode=("plain", "mixed_precision", "frozen", "no_sync"))
    @conforms("memory.steady")
    def test_nothing_grows(self, mode: str) -> None:
        drive = self.stack("plain" if mode == "no_sync" else mode, 3)

        def held_after(rounds: int) -> int:
            for _ in range(rounds):
                drive.evaluate()
                drive.train(1, syncs=(mode != "no_sync", True))
            return self.meter.held()

        warm = held_after(2)
        self.meter.check("growth over six steps", held_after(6) - warm, UNIT / 64, above=warm)

    @grid(after=("training", "evaluation", "forward"))
    @conforms("memory.released")
    def test_deleting_the_model_frees_it(self, after: str) -> None:
        drive = self.stack("plain", 3)
        drive.train(2)
        if after != "training":
            drive.evaluate(grad=after == "forward")
        drive.close()
        self.meter.check("held after deleting the model", self.meter.held(), UNIT / 8)
