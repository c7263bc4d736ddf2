"""What goes over the wire, from the harness's own trace."""

from collections.abc import Iterable, Sequence
from functools import partial
from statistics import mean
from typing import Any

import torch
import torch.distributed as dist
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


def only(trace: Iterable[Collective], *kinds: str) -> list[Collective]:
    return [c for c in trace if c.kind in kinds]


def payload(trace: Iterable[Collective]) -> float:
    """Bytes of whole data. To gather or reduce them pair by pair, a rank sends and receives (N-1)/N."""
    ranks = dist.get_world_size()
    return sum(c.nbytes * (ranks / (ranks - 1) / 2 if c.kind in ("send", "recv") else 1) for c in trace)


def volume(trace: Sequence[Collective]) -> float:
    """An all-reduce is a reduce-scatter and an all-gather, so it counts twice."""
    return payload(trace) + payload(only(trace, "all_reduce"))


def gathered(trace: Sequence[Collective], model_bytes: int, start: int = 0) -> float:
    """Model sizes of parameters from `start` on, in a trace that reduces every gradient once.

    An all-to-all or a send can carry either, so whatever the gradients cannot account for is parameters.
    """
    gradients = model_bytes - payload(only(trace[:start], "reduce_scatter", "reduce"))
    later = trace[start:]
    return max(payload(only(later, "all_gather", "broadcast")), payload(later) - gradients) / model_bytes


def reduced(trace: Iterable[Collective], model_bytes: int) -> float:
    """Model sizes in collectives that add up what they carry."""
    return volume(only(trace, "reduce_scatter", "reduce", "all_reduce")) / model_bytes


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
        if mode == "mixed_precision" and reduced(trace, drive.model_bytes) > 1.5:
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
        self.assertLessEqual(gathered(trace, drive.model_bytes), SLACK, "model sizes gathered in a step")

    @grid(mode=("plain", "one_unit", "hybrid"))
    @conforms("communication.no-sync")
    def test_no_gradients_sent_without_sync(self, mode: str) -> None:
        drive = self.drive(six_layers, **MODES[mode])
        for _ in range(2):
            with self.collectives() as local:
                drive.accumulate(last=False, sync=False)
            self.assertLessEqual(reduced(local, drive.model_bytes), SLACK - 1, "model sizes reduced")
            drive.train(1)
        with self.collectives() as synced:
            drive.train(1)
        # Whichever collectives carry the gradients, leaving them out saves the size of the model.
        saved = mean(self.exchange(volume(synced) - volume(local))) / drive.model_bytes
        self.assertLessEqual(1 - saved, SLACK - 1, "model sizes of gradients sent without sync")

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
        before = len(self.context.trace.collectives)
        with self.collectives() as trace:
            drive.accumulate()
        for index in range(1, 6):
            later = 6 * gathered(trace, drive.model_bytes, start=issued[index] - before)
            self.assertLess(later, index - 0.5, f"units still to be gathered when unit {index} computes")

    @grid(world_size=(1024,))
    @fake_world()
    @conforms("communication.large-world")
    def test_layout_and_volume(self) -> None:
        """An engine may keep two gather buffers, as in `memory.at-rest`. The rest goes by further layers."""
        meter, sizes, held = self.memory_meter(), [], []
        for pairs in (2, 3):
            drive = self.drive(partial(Stack, (256, *(2048, 1024) * pairs), bias=False), optimizer=PLAIN_SGD)
            drive.train(1)
            with self.collectives() as trace:
                drive.train(1)
            self.assertLessEqual(volume(trace) / drive.model_bytes, 3 * SLACK, "model sizes moved in a step")
            sizes.append(drive.model_bytes)
            held.append(meter.held())
            buffers = 2 * max(drive.parameter_bytes.values())
            meter.check("held between steps", held[-1], buffers + 4 * sizes[-1] / 1024 + meter.rounding(16))
            drive.close()
        due = 4 * (sizes[1] - sizes[0]) / 1024 + meter.rounding(16)
        meter.check("held between steps for two more layers", held[1] - held[0], due, above=held[0])


class TestManyRanks(FSDPTestMultiThread):
    world_size = 32

    @allow_time(3)
    @conforms("communication.many-ranks")
    def test_results(self) -> None:
        self.start(lambda: Stack((5, 37))).train(2)
