"""How a model gets its first values. Every case trains afterwards, with uneven shards."""

import torch

from fsdp_conformance import FSDPTest, ModelFactory, Placement, Units, conforms, grid, needs_devices
from fsdp_conformance.models import MLP, Buffered, Stack, Transformer

META = Placement.META


class TestInitialization(FSDPTest):
    world_size = 3

    @grid([{"model": Buffered, "world_size": 1}, {"model": Buffered}, {"model": Transformer}])
    @conforms("initialization.meta")
    def test_meta(self, model: ModelFactory) -> None:
        self.start(model, placement=META).train(2)

    @grid(units=(Units.ROOT, Units.NESTED))
    @conforms("initialization.meta")
    def test_meta_gives_each_modules_own_distribution(self, units: Units) -> None:
        """A linear layer's weights are uniform within 1/sqrt(inputs), which a flat shard no longer knows."""
        state = self.drive(lambda: Stack((100, 25, 100)), units=units, placement=META).state()
        for name, limit in (("layers.0.weight", 0.1), ("layers.1.weight", 0.2)):
            row_maxima = state[name].abs().amax(dim=1)
            self.assertTrue(
                limit / 3 < row_maxima.min() and 0.9 * limit < row_maxima.max() <= limit * 1.001, name
            )

    @conforms("initialization.meta")
    def test_meta_resets_constants(self) -> None:
        state = self.drive(Transformer, placement=META).state()
        norms = {name: tensor for name, tensor in state.items() if "norm." in name}
        expected = {name: tensor for name, tensor in Transformer().state_dict().items() if "norm." in name}
        self.compare.identical("layer norm's", norms, expected)

    @grid(world_size=(4,))
    @conforms("initialization.meta")
    def test_meta_gives_replicas_the_same_values(self) -> None:
        self.start(MLP, placement=META, replicas=2).train(1)

    @grid(world_size=(4,))
    @needs_devices(1)
    @conforms("initialization.meta-memory")
    def test_meta_never_holds_the_model(self) -> None:
        meter = self.memory_meter()
        with meter.phase("initialisation") as phase:
            drive = self.drive(lambda: Stack((128,) * 25, bias=False), placement=META)
        meter.check("peak above the shards", phase.overhead, drive.model_bytes / 4, above=phase.after)
        meter.check("peak", phase.peak, drive.model_bytes * 0.95)

    @grid(world_size=(2, 3))
    @conforms("initialization.random")
    def test_random_values_do_not_repeat(self) -> None:
        state = self.drive(lambda: Stack((24,) * 4), placement=META).state()
        values = torch.cat([tensor.flatten() for tensor in state.values()])
        self.assertGreater(len(values.unique()) / len(values), 0.95, "the share of distinct values")

    @grid(placement=(Placement.DEVICE, Placement.HOST, META), units=(Units.ROOT, Units.NESTED))
    @conforms("initialization.broadcast")
    def test_broadcast(self, placement: Placement, units: Units) -> None:
        trial = self.start(Buffered, units=units, placement=placement, broadcast=True)
        self.compare.identical("initial state", trial.state(), trial.origin)
        trial.train(2)

    @grid([{"replicas": 2}, {"replicas": 4}], world_size=(4,))
    @conforms("initialization.broadcast")
    def test_broadcast_reaches_replicas(self, replicas: int) -> None:
        self.start(Buffered, broadcast=True, replicas=replicas).train(1)

    @grid(dtype=(torch.bfloat16, torch.float64))
    @conforms("initialization.cast")
    def test_cast_after_wrapping(self, dtype: torch.dtype, trigger: bool) -> None:
        trial = self.start(MLP, cast=dtype if trigger else None)
        trial.train(3)
        self.assertEqual(
            {tensor.dtype for tensor in trial.state().values()}, {dtype if trigger else torch.float32}
        )
