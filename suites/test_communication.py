"""What goes over the wire, from the harness's own trace."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance import (
    PLAIN_SGD,
    Clip,
    Collective,
    FSDPTest,
    FSDPTestMultiThread,
    Precision,
    Units,
    allow_time,
    conforms,
    fake_world,
    grid,
)
from fsdp_conformance.models import Stack, Transformer

#: Room for padding, and for small collectives that carry no model data.
SLACK = 1.05
MODES: dict[str, dict[str, Any]] = {
    "plain": {},
    "one_unit": {"units": Units.ROOT},
    "mixed_precision": {"precision": Precision(torch.bfloat16)},
    "clipping": {"clip": Clip(0.25)},
    "hybrid": {"replicas": 2},
}


def six_layers() -> Stack:
    return Stack((96,) * 7, bias=False)


def volume(trace: Iterable[Collective], kinds: str = "") -> int:
    """Bytes of whole data. An all-reduce is a reduce-scatter and an all-gather, so it counts twice."""
    return sum(c.nbytes * (2 if c.kind == "all_reduce" else 1) for c in trace if kinds in c.kind)


class TestCommunication(FSDPTest):
    world_size = 4

    @grid(mode=("plain", "clipping", "hybrid"))
    @conforms("communication.order")
    def test_same_sequence_on_all_ranks(self, mode: str) -> None:
        with self.collectives() as trace:
            drive = self.drive(Transformer, **MODES[mode])
            drive.train(2)
            drive.evaluate()
        for theirs in self.exchange(trace):
            shared = {c.group for c in trace} & {c.group for c in theirs}
            ours, others = (
                [
                    (c.group, c.kind, c.dtype, c.nbytes)
                    for c in each
                    if c.group in shared and c.kind not in ("send", "recv")
                ]
                for each in (trace, theirs)
            )
            self.assertEqual(ours, others)

    @grid(mode=MODES)
    @conforms("communication.volume")
    def test_bytes_per_step(self, mode: str) -> None:
        drive = self.drive(six_layers, **MODES[mode])
        drive.train(1)
        with self.collectives() as trace:
            drive.train(2)
        # Replicas add an all-reduce of one shard: here, twice half of the model.
        passes = {"mixed_precision": 1.5, "hybrid": 4}.get(mode, 3)
        if mode == "mixed_precision" and volume(trace, "reduce") > 1.5 * drive.model_bytes:
            passes = 2  # reducing in float32 anyway is `precision.wire-dtype`'s business
        self.assertLessEqual(
            volume(trace) / 2 / drive.model_bytes, passes * SLACK, "model sizes moved in a step"
        )

    @grid(world_size=(2,))
    @conforms("communication.volume")
    def test_bytes_per_evaluation(self) -> None:
        drive = self.drive(six_layers)
        drive.train(1)
        with self.collectives() as trace:
            drive.evaluate()
        due = 1 + 1 / 6  # an engine may prefetch one unit for a backward that does not come
        self.assertLessEqual(
            volume(trace) / drive.model_bytes, due * SLACK, "model sizes moved in evaluation"
        )

    @grid(world_size=(2,))
    @conforms("communication.no-reshard")
    def test_one_gather_without_resharding(self) -> None:
        drive = self.drive(six_layers, reshard_after_forward=False)
        drive.train(1)
        with self.collectives() as trace:
            drive.train(1)
        self.assertLessEqual(
            volume(trace, "gather") / drive.model_bytes, SLACK, "model sizes gathered in a step"
        )

    @grid(mode=("plain", "one_unit", "hybrid"))
    @conforms("communication.no-sync")
    def test_no_gradients_sent_without_sync(self, mode: str) -> None:
        drive = self.drive(six_layers, **MODES[mode])
        for _ in range(2):
            with self.collectives(), self.collectives(may_be_empty=True) as trace:
                drive.accumulate(last=False, sync=False)
            self.assertLessEqual(
                volume(trace, "reduce") / drive.model_bytes, SLACK - 1, "model sizes reduced"
            )
            drive.train(1)

    @grid(world_size=(2,))
    @conforms("communication.prefetch")
    def test_backward_prefetch(self) -> None:
        issued: dict[int, int] = {}

        class Watched(nn.Linear):
            index = 0

            def forward(layer, x: Tensor) -> Tensor:
                y = super().forward(x)
                y.register_hook(lambda _: issued.update({layer.index: len(self.context.trace.collectives)}))
                return y * 1  # so that the hook runs inside the unit, just before its matrix products

        def model() -> Stack:
            stack = six_layers()
            for index, layer in enumerate(stack.layers):
                layer.__class__, layer.index = Watched, index  # type: ignore[assignment]
            return stack

        drive = self.drive(model)
        drive.train(2)
        with self.collectives():
            drive.accumulate()
        for index in range(1, 5):
            later = (
                volume(self.context.trace.collectives[issued[index] :], "all_gather") / drive.model_bytes * 6
            )
            self.assertLess(later, index - 0.5, f"units still to be gathered when unit {index} computes")

    @grid(world_size=(1024,))
    @fake_world()
    @conforms("communication.large-world")
    def test_layout_and_volume(self) -> None:
        meter = self.memory_meter()
        drive = self.drive(lambda: Stack((256, 2048, 1024), bias=False), optimizer=PLAIN_SGD)
        drive.train(1)
        with self.collectives() as trace:
            drive.train(1)
        self.assertLessEqual(volume(trace) / drive.model_bytes, 3 * SLACK, "model sizes moved in a step")
        meter.check("held between steps", meter.held(), 4 * drive.model_bytes / 1024 + meter.rounding(16))


class TestManyRanks(FSDPTestMultiThread):
    world_size = 32

    @allow_time(3)
    @conforms("communication.many-ranks")
    def test_results(self) -> None:
        self.start(lambda: Stack((5, 37))).train(2)
