"""Parameters that do not train. The harness holds each of them to its exact bits."""

import torch
from torch import Tensor, nn

from fsdp_conformance import ADAMW, FSDPTest, Precision, Units, conforms, grid
from fsdp_conformance.models import MLP

ROOT = ("stem", "head")
WHOLE = {
    "middle": ("blocks.1",),
    "root": ROOT,
    "bottom": (*ROOT, "blocks.0", "blocks.1"),
    "top": (*ROOT, "blocks.1", "blocks.2"),
    "all_but_root": ("blocks",),
}
PARTS = {
    "first_layer": ("blocks.1.up",),
    "last_bias": ("blocks.1.down.bias",),
    "all_weights": tuple(f"blocks.{i}.{layer}.weight" for i in range(3) for layer in ("up", "down")),
    "stem": ("stem",),
}


class Deaf(nn.Linear):
    """Takes an input that needs a gradient, and ignores it."""

    def forward(self, x: Tensor, ignored: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)


class WithDeafUnit(MLP):
    def __init__(self) -> None:
        super().__init__(depth=1)
        self.deaf = Deaf(7, 11)
        self.units = ["blocks.0", "deaf"]

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        hidden = self.stem(x)
        return self.head(self.blocks[0](hidden + self.deaf(x, hidden)))


class TestFrozen(FSDPTest):
    @grid(part=WHOLE, world_size=(3,))
    @conforms("frozen.whole-units")
    def test_whole_units(self, part: str) -> None:
        self.start(MLP, frozen=WHOLE[part]).train(3)

    @grid(part=("middle", "bottom"))
    @conforms("frozen.whole-units")
    def test_in_mixed_precision(self, part: str) -> None:
        self.start(MLP, frozen=WHOLE[part], precision=Precision(torch.bfloat16), optimizer=ADAMW).train(2)

    @grid(part=("middle", "bottom"))
    @conforms("frozen.whole-units")
    def test_without_sync_or_resharding(self, part: str) -> None:
        self.start(MLP, frozen=WHOLE[part], reshard_after_forward=False).train(2, syncs=(False, True))

    @conforms("frozen.whole-units")
    def test_frozen_unit_called_twice(self) -> None:
        self.start(MLP, frozen=("blocks.1",)).train(2, route=(1, 0, 1, 2))

    @grid(reshard=(True, False))
    @conforms("frozen.whole-units")
    def test_frozen_unit_ignores_its_input(self, reshard: bool) -> None:
        self.start(WithDeafUnit, frozen=("deaf",), reshard_after_forward=reshard).train(2)

    @grid(part=PARTS, world_size=(3,))
    @conforms("frozen.partial-units")
    def test_partial_units(self, part: str, trigger: bool) -> None:
        self.start(MLP, frozen=PARTS[part] if trigger else WHOLE["middle"]).train(3)

    @conforms("frozen.partial-units")
    def test_one_unit_mostly_frozen(self, trigger: bool) -> None:
        frozen = WHOLE["bottom"] if trigger else ()
        self.start(MLP, units=Units.ROOT, frozen=frozen, precision=Precision(torch.bfloat16)).train(
            2, syncs=(True, True)
        )

    @grid(reshard=(True, False))
    @conforms("frozen.changes")
    def test_freeze_then_unfreeze(self, reshard: bool) -> None:
        trial = self.start(MLP, reshard_after_forward=reshard)
        for requires_grad in (False, True):
            trial.train(2)
            trial.rebase()
            trial.set_requires_grad("blocks.1", requires_grad)
        trial.train(2)

    @conforms("frozen.changes")
    def test_freeze_before_the_first_forward(self) -> None:
        trial = self.start(MLP)
        trial.set_requires_grad("blocks.0", False)
        trial.train(2)

    @grid(after=("wrapping", "evaluation", "training"), reshard=(True, False))
    @conforms("frozen.changes")
    def test_unfreeze(self, after: str, reshard: bool) -> None:
        trial = self.start(MLP, frozen=("blocks.1",), reshard_after_forward=reshard)
        if after == "training":
            trial.train(1)
        elif after == "evaluation":
            trial.evaluate()
        trial.set_requires_grad("blocks.1", True)
        trial.train(2)

    @conforms("frozen.changes")
    def test_unfreeze_in_mixed_precision(self) -> None:
        trial = self.start(MLP, frozen=("blocks.1",), precision=Precision(torch.bfloat16, torch.float32))
        trial.train(1)
        trial.set_requires_grad("blocks.1", True)
        trial.train(2)

    @conforms("frozen.partial-changes")
    def test_change_part_of_a_unit(self, trigger: bool) -> None:
        trial = self.start(MLP)
        for requires_grad in (False, True):
            trial.train(1)
            trial.rebase()
            trial.set_requires_grad("blocks.1.up" if trigger else "blocks.1", requires_grad)
        trial.train(2)
