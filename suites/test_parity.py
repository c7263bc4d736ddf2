"""Sharded training gives what one process gives."""

from typing import Any

import torch

from fsdp_conformance import (
    ADAMW,
    PLAIN_SGD,
    Clip,
    Feature,
    FSDPTest,
    ModelFactory,
    PerRank,
    Placement,
    Precision,
    Trial,
    Units,
    conforms,
    grid,
    needs_devices,
)
from fsdp_conformance.models import MLP, Assembled, Buffered, ConvNet, Stack, Transformer

MODELS = (MLP, ConvNet, Transformer)
WORLD_SIZES = (1, 2, 3, 4)


class Ragged(MLP):
    def forward(self, x: torch.Tensor, rows: int = 6) -> torch.Tensor:  # type: ignore[override]
        return super().forward(x[:rows])


class TestParity(FSDPTest):
    @grid(model=MODELS, units=(Units.ROOT, Units.NESTED), world_size=WORLD_SIZES)
    @conforms("parity.training")
    def test_training(self, model: ModelFactory, units: Units) -> None:
        self.start(model, units=units).train(3)

    @grid(world_size=(2, 3))
    @conforms("parity.training")
    def test_every_module_a_unit(self) -> None:
        self.start(Transformer, units=Units.EVERY_MODULE).train(3)

    @conforms("parity.training")
    def test_long_run(self) -> None:
        """Engines change path after a warm-up, and reuse buffers in turn."""
        self.start(lambda: MLP(depth=2)).train(24)

    @conforms("parity.training")
    def test_many_units(self) -> None:
        self.start(lambda: MLP(depth=12)).train(2)

    @grid(world_size=(2, 3))
    @conforms("parity.training")
    def test_large_parameters(self) -> None:
        """A million elements, beside small tensors: past the thresholds of buckets and chunks."""
        self.start(lambda: Stack((7, 1031, 1021, 3))).train(2)

    @grid(model=(Buffered, Transformer), world_size=(1, 3))
    @conforms("parity.initial-state")
    def test_initial_state(self, model: ModelFactory) -> None:
        trial = self.start(model)
        self.compare.identical("initial state", trial.state(), trial.origin)

    @grid(model=(ConvNet, Buffered), world_size=(2, 3))
    @conforms("parity.buffers")
    def test_buffers(self, model: ModelFactory) -> None:
        trial = self.start(model)
        trial.train(2)
        trial.evaluate()
        trial.train(1)

    @grid([{"exponent": -40}, {"exponent": 40}])
    @conforms("parity.gradient-range")
    def test_gradient_range(self, exponent: int) -> None:
        """The learning rate undoes the factor, so the updates have their usual size."""
        trial = self.start(MLP, optimizer=PLAIN_SGD)
        for optimizer in trial.optimizers:
            optimizer.param_groups[0]["lr"] *= 2.0**-exponent
        trial.train(2, weight=2.0**exponent)

    @grid(world_size=(3,))
    @conforms("parity.gradient-range")
    def test_one_rank_has_zero_gradients(self) -> None:
        trial = self.start(MLP)
        for silent in range(self.world_size):
            trial.train(1, weight=PerRank(lambda rank, silent=silent: float(rank != silent)))  # type: ignore[misc]

    @grid(world_size=(3,))
    @conforms("parity.gradient-range")
    def test_batch_sizes_differ(self) -> None:
        trial = self.start(Ragged)
        trial.train(1, rows=PerRank(lambda rank: 1 + 2 * rank))
        trial.train(1, rows=PerRank(lambda rank: 6 - rank))

    @needs_devices(1)
    @conforms("parity.full-grads")
    def test_reading_offloaded_gradients(self) -> None:
        self.check_reading(self.start(MLP, offload=True))

    @grid(world_size=(4,))
    @conforms("parity.full-grads")
    def test_reading_replicated_gradients(self) -> None:
        self.check_reading(self.start(MLP, replicas=2))

    def check_reading(self, trial: Trial) -> None:
        trial.accumulate()
        trial.check_gradients(trial.gradients())
        trial.step()
        trial.check_weights()

    @conforms("parity.independent-models")
    def test_two_models(self) -> None:
        student, teacher = self.start(MLP), self.start(MLP, variant=1)
        for _ in range(2):
            forward = student.forward()
            teacher.evaluate()
            student.backward(forward)
            teacher.train(1)
            student.step()
        student.check_weights()

    @grid(
        [{"model": m, "world_size": n} for m, n in ((MLP, 1), (MLP, 3), (ConvNet, 2), (Transformer, 4))],
        units=(Units.ROOT, Units.NESTED),
    )
    @conforms("parity.no-reshard")
    def test_no_reshard(self, model: ModelFactory, units: Units) -> None:
        self.start(model, units=units, reshard_after_forward=False).train(3)


#: word -> (the features that it needs, its part of the setup)
CHOICES: dict[str, tuple[tuple[Feature, ...], dict[str, Any]]] = {
    "2x2": ((Feature.HYBRID,), {"replicas": 2}),
    "deep": ((), {"units": [f"parts.{index}{inner}" for index in range(3) for inner in ("", ".inner")]}),
    "keep": ((Feature.NO_RESHARD,), {"reshard_after_forward": False}),
    "bf16": ((Feature.MIXED_PRECISION,), {"precision": Precision(torch.bfloat16)}),
    "bf16sum32": (
        (Feature.MIXED_PRECISION, Feature.REDUCE_DTYPE),
        {"precision": Precision(torch.bfloat16, torch.float32)},
    ),
    "offload": ((Feature.CPU_OFFLOAD,), {"offload": True}),
    "host": ((Feature.HOST_INIT,), {"placement": Placement.HOST}),
    "meta": ((Feature.META_INIT,), {"placement": Placement.META}),
    "synced": ((), {}),
    "local": ((Feature.NO_SYNC,), {}),
    "clip": ((Feature.CLIPPING,), {"clip": Clip(0.25)}),
    "frozen": ((Feature.FROZEN,), {"frozen": ("parts.1",)}),
    "tied": ((Feature.TIED,), {}),
    "twice": ((Feature.TIED,), {}),
    "recompute": ((Feature.RECOMPUTE,), {}),
    "reentrant": ((Feature.RECOMPUTE,), {}),
    "adamw": ((), {"optimizer": ADAMW}),
    "evaluate": ((Feature.CONTROL_FLOW,), {}),
    "reload": ((Feature.LOAD_STATE,), {}),
}
#: Any two words that can go together share a row, and so does any word with the absence of another.
#: The rows are written out because they are part of the case ids.
ROWS = (
    "2x2 offload meta frozen twice recompute adamw evaluate",
    "2x2 bf16 host synced clip tied reentrant evaluate",
    "2x2 keep bf16sum32 offload local clip adamw reload",
    "2x2 deep bf16sum32 local frozen tied recompute",
    "w1 bf16 meta clip reentrant reload",
    "w1 keep host local recompute adamw",
    "w1 deep keep bf16sum32 offload synced clip twice adamw evaluate",
    "w1 deep keep bf16sum32 offload host frozen tied twice reentrant adamw reload",
    "w2 bf16 offload synced frozen adamw",
    "w2 keep offload host synced clip twice adamw evaluate",
    "w2 deep synced frozen tied recompute reload",
    "w2 deep bf16sum32 tied reentrant adamw",
    "w2 deep keep meta local clip reentrant evaluate",
    "w3 bf16 meta synced twice adamw",
    "w3 bf16sum32 meta synced clip frozen twice reentrant adamw reload",
    "w3 deep keep offload host clip tied",
    "w3 deep keep bf16 offload local clip frozen twice recompute evaluate",
)
SIZES = {"w1": 1, "w2": 2, "w3": 3, "2x2": 4}


class TestPairs(FSDPTest):
    @grid([{"row": row, "world_size": SIZES[row.split()[0]]} for row in ROWS])
    @conforms("parity.pairwise")
    def test_row(self, row: str) -> None:
        """What the adapter or the device lacks is left out, so that the row's other pairs still count."""
        offered = self.adapter.features - ({Feature.CPU_OFFLOAD} if self.device.type == "cpu" else set())
        words = {word for word in row.split() if word in CHOICES and offered >= set(CHOICES[word][0])}
        ties = [("stem.weight", "head.weight")] if "tied" in words else []
        recompute = "reentrant" if "reentrant" in words else "plain" if "recompute" in words else ""
        setup = {key: value for word in words for key, value in CHOICES[word][1].items()}
        trial = self.start(lambda: Assembled(ties=ties, recompute=recompute), **setup)
        syncs = ("synced" in words, True) if words & {"synced", "local"} else (True,)
        route = (0, 1, 2, 0) if "twice" in words else None
        trial.train(1, syncs=syncs, route=route)
        if "evaluate" in words:
            trial.evaluate()
        if "reload" in words:
            trial.load(Assembled(ties=ties).state_dict())
        trial.train(2, syncs=syncs, route=route)
