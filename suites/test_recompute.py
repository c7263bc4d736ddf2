"""Activation checkpointing."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import checkpoint

from fsdp_conformance import FSDPTest, FullyShard, Precision, Units, conforms, grid
from fsdp_conformance.models import MLP, Block, Stack


class DropoutBlock(Block):
    def __init__(self, reentrant: bool | None = None) -> None:
        super().__init__()
        self.reentrant = reentrant

    def branch(self, x: Tensor) -> Tensor:
        hidden = self.up(x).tanh()
        # Drawn on the host, so that the oracle gets the same mask on any device and in any dtype.
        return self.down(hidden * (torch.rand(hidden.shape) > 0.25).to(hidden))

    def forward(self, x: Tensor) -> Tensor:
        if self.reentrant is None:
            return x + self.branch(x)
        return x + checkpoint(self.branch, x, use_reentrant=self.reentrant)


class Recomputed(MLP):
    """`span`: how many blocks each checkpoint encloses; 0 puts it inside each block."""

    def __init__(self, span: int, reentrant: bool) -> None:
        super().__init__()
        self.span, self.reentrant = span, reentrant
        self.blocks = nn.ModuleList(DropoutBlock(None if span else reentrant) for _ in range(3))

    def run(self, route: Sequence[int], x: Tensor) -> Tensor:
        for index in route:
            x = self.blocks[index](x)
        return x

    def forward(self, x: Tensor, route: Sequence[int] | None = None) -> Tensor:
        x, route = self.stem(x), route or (0, 1, 2)
        if not self.span:
            return self.head(self.run(route, x))
        for start in range(0, len(route), self.span):
            x = checkpoint(
                partial(self.run, route[start : start + self.span]), x, use_reentrant=self.reentrant
            )
        return self.head(x)


class Doubled(Stack):
    """Each layer runs twice in a region, so the first call's output is recomputed too."""

    def __init__(self, recomputes: bool) -> None:
        super().__init__()
        self.recomputes = recomputes

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            region = nn.Sequential(layer, nn.Tanh(), layer)
            x = checkpoint(region, x, use_reentrant=False) if self.recomputes else region(x)
        return x


#: name -> (setup, arguments of `train`)
COMPANIONS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "frozen_unit": ({"frozen": ("blocks.1",)}, {}),
    "unit_called_twice": ({}, {"route": (0, 1, 0, 2, 2)}),
    "mixed_precision": ({"precision": Precision(torch.bfloat16)}, {}),
    "accumulation": ({}, {"syncs": (True, True)}),
    "no_sync": ({}, {"syncs": (False, True)}),
    "no_reshard": ({"reshard_after_forward": False}, {}),
}


class TestRecompute(FSDPTest):
    @grid(reentrant=(False, True), world_size=(3,))
    @conforms("recompute.inside")
    def test_inside_units(self, reentrant: bool) -> None:
        self.start(lambda: Recomputed(0, reentrant)).train(3)

    @grid(reentrant=(False, True))
    @conforms("recompute.inside")
    def test_several_checkpoints_in_one_unit(self, reentrant: bool) -> None:
        """Each reentrant checkpoint is a backward of its own, so the unit's gradients arrive in parts."""
        self.start(lambda: Recomputed(1, reentrant), units=Units.ROOT).train(2)

    @grid(span=(1, 2), reentrant=(False, True))
    @conforms("recompute.around")
    def test_around_units(self, span: int, reentrant: bool) -> None:
        self.start(lambda: Recomputed(span, reentrant)).train(3)

    @grid(unit=("wrapper", "wrapped"), reentrant=(False, True))
    @conforms("recompute.by-class")
    def test_applied_by_class(self, unit: str, reentrant: bool) -> None:
        kind = wrappers.CheckpointImpl.REENTRANT if reentrant else wrappers.CheckpointImpl.NO_REENTRANT
        prepare = partial(
            wrappers.apply_activation_checkpointing,
            checkpoint_wrapper_fn=partial(wrappers.checkpoint_wrapper, checkpoint_impl=kind),
            check_fn=lambda module: isinstance(module, Block),
        )
        suffix = "" if unit == "wrapper" else "._checkpoint_wrapped_module"
        self.start(MLP, prepare=prepare, units=[f"blocks.{index}{suffix}" for index in range(3)]).train(2)

    @grid(
        [{"span": 0, "reentrant": False}, {"span": 1, "reentrant": False}, {"span": 1, "reentrant": True}],
        companion=COMPANIONS,
    )
    @conforms("recompute.combined")
    def test_with(self, span: int, reentrant: bool, companion: str) -> None:
        setup, training = COMPANIONS[companion]
        self.start(lambda: Recomputed(span, reentrant), **setup).train(2, **training)

    @conforms("recompute.combined")
    def test_units_cast_their_inputs_and_outputs_again(self) -> None:
        through, low = FullyShard(policy={"output_dtype": torch.float32}), Precision(torch.bfloat16)
        kept, recomputed = (
            self.drive(partial(Doubled, recomputes), through=through, precision=low)
            for recomputes in (False, True)
        )
        kept.train(2)
        recomputed.train(2)
        self.compare.identical("with activation checkpointing,", recomputed.state(), kept.state())
