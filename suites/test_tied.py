"""Parameters and modules that are used in several places."""

import torch

from fsdp_conformance import ADAMW, Checkpoint, Format, FSDPTest, Placement, Precision, Units, conforms, grid
from fsdp_conformance.models import MLP, Stack, TiedLM

BLOCKS = ("blocks.0", "blocks.1")


def tied_inside_a_block() -> MLP:
    model = MLP(depth=2, width=13)
    model.blocks[1].down.weight = model.blocks[1].up.weight  # type: ignore[union-attr]
    return model


def tied_layers(tied: bool) -> Stack:
    model = Stack((7, 7, 7, 7))
    if tied:
        model.layers[2].weight = model.layers[0].weight
    return model


def block_listed_twice() -> MLP:
    model = MLP()
    model.blocks[2] = model.blocks[0]
    return model


def layer_in_two_blocks() -> MLP:
    model = MLP()
    model.blocks[1].up = model.blocks[0].up
    return model


class TestTied(FSDPTest):
    world_size = 3

    @grid(units=(Units.ROOT, Units.NESTED), world_size=(1, 3))
    @conforms("tied.within-unit")
    def test_embedding_and_head_in_the_root(self, units: Units) -> None:
        self.start(TiedLM, units=units).train(3)

    @conforms("tied.within-unit")
    def test_inside_a_nested_unit(self) -> None:
        self.start(tied_inside_a_block, optimizer=ADAMW).train(2, syncs=(True, True))

    @conforms("tied.within-unit")
    def test_in_mixed_precision(self) -> None:
        self.start(TiedLM, precision=Precision(torch.bfloat16)).train(2)

    @grid(own_units=("embedding", "head", "embedding_head"))
    @conforms("tied.across-units")
    def test_embedding_and_head_apart(self, own_units: str, trigger: bool) -> None:
        self.start(lambda: TiedLM(tied=trigger), units=(*own_units.split("_"), *BLOCKS)).train(3)

    @conforms("tied.across-units")
    def test_sibling_units(self, trigger: bool) -> None:
        self.start(lambda: tied_layers(trigger)).train(3)

    @conforms("tied.across-units")
    def test_full_state_before_training(self, trigger: bool) -> None:
        """An engine that would raise in the first forward must not hand out a wrong state before it."""
        trial = self.start(lambda: tied_layers(trigger), units=("layers.2",))
        trial.check_weights()
        trial.train(1)

    @grid(route=("010", "000", "01212"), reshard=(True, False))
    @conforms("tied.reused-module")
    def test_unit_called_again(self, route: str, reshard: bool) -> None:
        depth = int(max(route)) + 1
        self.start(lambda: MLP(depth), reshard_after_forward=reshard).train(2, route=[int(i) for i in route])

    @conforms("tied.across-units")
    def test_unit_under_two_names(self, trigger: bool) -> None:
        self.start(block_listed_twice if trigger else MLP).train(2)

    @conforms("tied.across-units")
    def test_module_in_two_units(self, trigger: bool) -> None:
        self.start(layer_in_two_blocks if trigger else MLP).train(2)

    @conforms("tied.checkpoint")
    def test_full_state_has_every_name(self) -> None:
        trial = self.start(TiedLM)
        trial.train(1)
        TiedLM().load_state_dict(trial.state(), strict=True)

    @grid(format=(Format.FULL, Format.SHARDED))
    @conforms("tied.checkpoint")
    def test_tie_survives_loading(self, format: Format) -> None:
        source, target = self.start(TiedLM), self.start(TiedLM, variant=1)
        source.train(1)
        Checkpoint.of(source, format).restore(target)
        target.train(2)

    @conforms("tied.meta-init")
    def test_tie_survives_meta_init(self, trigger: bool) -> None:
        self.start(lambda: TiedLM(tied=trigger), placement=Placement.META).train(2)

    @conforms("tied.meta-init")
    def test_tie_survives_meta_init_from_the_first_rank(self, trigger: bool) -> None:
        self.start(lambda: TiedLM(tied=trigger), placement=Placement.META, broadcast=True).train(2)
