"""Offload, against every way of getting a model onto the device and of wrapping it."""

from typing import Any

import torch

from fsdp_conformance import (
    ADAMW,
    Checkpoint,
    Clip,
    Feature,
    Format,
    FSDPTest,
    Placement,
    Precision,
    Units,
    conforms,
    grid,
    needs_devices,
    needs_features,
)
from fsdp_conformance.models import MLP, Buffered, Stack, TiedLM

#: For `Buffered`, whose blocks have 310 parameters and whose layers have at most 156.
WRAPPINGS = {
    "size_policy": 200,
    "every_module": Units.EVERY_MODULE,
    "manual": ("blocks.0", "blocks.1", "head"),
}
#: For `three_layers`.
WIDE_WRAPPINGS = {
    "size_policy": 10_000,
    "every_module": Units.EVERY_MODULE,
    "manual": ("layers.0", "layers.1"),
}
COMPANIONS: dict[str, dict[str, Any]] = {
    "clipping": {"clip": Clip(0.25)},
    "bfloat16": {"precision": Precision(torch.bfloat16)},
    "bfloat16_reduced_in_float32": {"precision": Precision(torch.bfloat16, torch.float32)},
    "loss_scaling": {"precision": Precision(torch.float16), "loss_scale": 64.0},
    "frozen_unit": {"frozen": ("blocks.1",)},
    "no_reshard": {"reshard_after_forward": False},
    "replicas": {"replicas": 2},
    "adamw": {"optimizer": ADAMW},
}


def three_layers() -> Stack:
    return Stack((128,) * 4, rows=1)


@needs_devices(1)
class TestCpuOffload(FSDPTest):
    def check_cell(self, offload: bool, placement: Placement, wrapping: str) -> None:
        self.start(Buffered, offload=offload, placement=placement, units=WRAPPINGS[wrapping]).train(3)
        meter = self.memory_meter()
        drive = self.drive(three_layers, offload=offload, placement=placement, units=WIDE_WRAPPINGS[wrapping])
        drive.accumulate()
        drive.step(zero=False)
        home = "cpu" if offload else self.device.type
        for kind, tensors in drive.optimizer_tensors().items():
            self.assertLessEqual({tensor.device.type for tensor in tensors}, {home}, f"where the {kind} are")
        # Less than the shard of a single layer, so that one unit that misses the setting shows.
        astray = meter.on_device() if offload else meter.on_host()
        meter.check(f"held between steps outside {home}", astray, drive.model_bytes / 3 / self.world_size / 2)

    @grid(placement=Placement, wrapping=WRAPPINGS)
    @conforms("cpu_offload.off")
    def test_off(self, placement: Placement, wrapping: str) -> None:
        self.check_cell(False, placement, wrapping)

    @grid(placement=(Placement.DEVICE, Placement.HOST, Placement.META), wrapping=WRAPPINGS)
    @conforms("cpu_offload.parity", "cpu_offload.placement")
    def test_on(self, placement: Placement, wrapping: str) -> None:
        self.check_cell(True, placement, wrapping)

    @grid(wrapping=WRAPPINGS)
    @conforms("cpu_offload.moved-after")
    def test_on_moved_after(self, wrapping: str, trigger: bool) -> None:
        self.check_cell(True, Placement.MOVED_AFTER if trigger else Placement.HOST, wrapping)

    @grid(world_size=(1, 3))
    @conforms("cpu_offload.parity")
    def test_other_world_sizes(self) -> None:
        self.start(TiedLM, offload=True).train(3)

    @grid(pattern=("sss", "lls", "sls"))
    @conforms("cpu_offload.accumulation")
    def test_accumulation(self, pattern: str) -> None:
        """ "l" is a microbatch whose gradients stay local, "s" one that syncs."""
        self.start(MLP, offload=True).train(2, syncs=[letter == "s" for letter in pattern])

    @conforms("cpu_offload.accumulation")
    def test_zeroed_gradients(self) -> None:
        trial = self.start(MLP, offload=True)
        for _ in range(3):
            trial.accumulate()
            trial.step(zero=False)
            trial.zero_grad(set_to_none=False)
        trial.check_weights()

    @grid(companion=COMPANIONS)
    @conforms("cpu_offload.combined")
    def test_with(self, companion: str) -> None:
        trial = self.start(MLP, offload=True, **COMPANIONS[companion])
        trial.train(3)
        trial.evaluate()

    @grid(grad=(False, True))
    @needs_features(Feature.CONTROL_FLOW)
    @conforms("cpu_offload.combined")
    def test_after_an_evaluation(self, grad: bool) -> None:
        trial = self.start(MLP, offload=True)
        for _ in range(2):
            trial.evaluate(grad=grad)
            trial.train(1)

    @grid(format=Format)
    @conforms("cpu_offload.combined")
    def test_with_checkpoint(self, format: Format) -> None:
        trial = self.start(Buffered, offload=True)
        trial.train(1)
        saved = Checkpoint.of(trial, format)
        trial.train(1)
        saved.restore(trial)
        trial.train(2)
        self.assertLessEqual({t.device.type for t in trial.optimizer_tensors()["parameters"]}, {"cpu"})
