"""Sharded training gives what one process gives."""

import torch

from fsdp_conformance import (
    PLAIN_SGD,
    FSDPTest,
    ModelFactory,
    PerRank,
    Precision,
    Trial,
    Units,
    conforms,
    grid,
    needs_devices,
)
from fsdp_conformance.models import MLP, Buffered, ConvNet, Stack, Transformer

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
        trial = self.start(MLP, optimizer=PLAIN_SGD, precision=Precision())  # float16 lacks the range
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
        trial.check_gradients()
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
