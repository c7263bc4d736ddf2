"""Under FSDP, the work reaches the device's own kernels and stays there."""

import math
from collections import Counter
from contextlib import nullcontext

import torch
from torch import Tensor

from fsdp_conformance import (
    ADAMW,
    FSDPTest,
    Placement,
    Units,
    conforms,
    grid,
    needs_devices,
    record_operators,
)
from fsdp_conformance.models import ConvNet, Stack

#: Larger tensors than this are data; smaller ones may be an engine's bookkeeping.
BOOKKEEPING = 64


class WithFactories(ConvNet):
    def forward(self, x: Tensor) -> Tensor:
        like_bias = torch.empty(self.head.bias.shape, device=self.head.bias.device).fill_(2)
        return super().forward(x) * like_bias + self.head.weight.new_zeros(5).cos()


@needs_devices(1)
class TestBackend(FSDPTest):
    @grid(units=(Units.ROOT, Units.NESTED))
    @conforms("backend.kernels")
    def test_kernels_are_reached(self, units: Units) -> None:
        self.start(WithFactories, units=units).train(1)
        drive = self.drive(WithFactories, units=units)
        with self.context.hooks.count_kernels() or nullcontext() as kernels, record_operators() as operations:
            drive.accumulate()
        on_device = [op for op in operations if {place for place, _ in op.outputs} == {self.device.type}]
        counts = Counter(op.name for op in on_device) if kernels is None else kernels
        self.assertEqual([counts["aten::convolution"], counts["aten::convolution_backward"]], [2, 2])
        for family in ("empty", "fill", "mul", "add", "cos"):
            self.assertTrue(
                any(name.startswith(f"aten::{family}") for name in counts), f"no kernel for {family}"
            )
        weights = [(5, 3, 3, 3), (7, 5, 3, 3)]
        self.assertEqual([op.inputs[1][1] for op in on_device if op.name == "aten::convolution"], weights)
        self.assertEqual(
            [op.inputs[2][1] for op in on_device if op.name == "aten::convolution_backward"], weights[::-1]
        )

    @grid(placement=(Placement.DEVICE, Placement.HOST))
    @conforms("backend.no-fallback")
    def test_nothing_runs_or_stays_on_the_cpu(self, placement: Placement) -> None:
        meter = self.memory_meter()
        drive = self.drive(lambda: Stack((64,) * 4), placement=placement, optimizer=ADAMW)
        drive.preload(3)
        drive.train(1)
        with record_operators() as operations:
            drive.train(2)
        on_cpu = {
            op.name
            for op in operations
            for place, shape in (*op.inputs, *op.outputs)
            if place == "cpu" and math.prod(shape) > BOOKKEEPING
        }
        self.assertEqual(on_cpu, set(), "operators with data on the CPU")
        meter.check("left on the CPU", meter.on_host(), drive.model_bytes / 16)
