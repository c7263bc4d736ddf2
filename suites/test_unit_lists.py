"""Lists of modules that `fully_shard` makes one unit of."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance import (
    PLAIN_SGD,
    Drive,
    Feature,
    FSDPTest,
    FullyShard,
    Model,
    conforms,
    grid,
    needs_devices,
)
from fsdp_conformance.models import MLP, TiedLM

FOUR_BLOCKS = partial(MLP, depth=4)
TWO_LISTS = FullyShard(lists=[("blocks.0", "blocks.1"), ("blocks.2", "blocks.3")])
ROUTES = {
    "first_only": (0, 2, 3),
    "last_only": (0, 1, 3),
    "twice": (0, 0, 1, 2, 3),
    "again": (0, 1, 2, 3, 1),
    "backwards": (3, 2, 1, 0),
    "interleaved": (0, 2, 1, 3),
}


class Headless(MLP):
    def forward(self, x: Tensor, with_head: bool = True) -> Tensor:  # type: ignore[override]
        x = self.blocks[1](self.blocks[0](self.stem(x)))
        return self.head(x) if with_head else x


class Probing(MLP):
    """It calls its first block again, and keeps the result for the loss."""

    def forward(self, x: Tensor, keep: Any) -> Tensor:  # type: ignore[override]
        output = super().forward(x, (0, 1))
        keep(self.blocks[0](output.repeat(1, 3)[:, :11]))
        return output


HEAD_IN_A_LIST: dict[str, Any] = {
    "units": ["blocks.0", "blocks.1", "head"],
    "through": FullyShard(lists=[("blocks.1", "head")]),
}


def backward_in_chunks(model: Any, x: Tensor) -> None:
    hidden = model(x, with_head=False)
    chunks = [chunk.detach().requires_grad_() for chunk in hidden.chunk(3)]
    for chunk in chunks:
        model.head(chunk).square().mean().backward()
    hidden.backward(torch.cat([chunk.grad for chunk in chunks]))  # type: ignore[misc]


def every_route(drive: Drive) -> None:
    drive.preload(len(ROUTES))
    for route in ROUTES.values():
        drive.train(1, route=route)


class TestUnitLists(FSDPTest):
    @conforms("unit_lists.one-unit")
    def test_as_many_collectives_as_one_module(self) -> None:
        counts = []
        for model, through in ((FOUR_BLOCKS, TWO_LISTS), (partial(MLP, depth=2), FullyShard())):
            drive = self.drive(model, through=through)
            drive.train(1)
            with self.collectives() as seen:
                drive.train(1)
            counts.append(sum(c.kind == "all_gather" or c.scatters_sums for c in seen))
        self.assertEqual(counts[0], counts[1])

    @grid(route=ROUTES, world_size=(3,))
    @conforms("unit_lists.any-calls")
    def test_route(self, route: str) -> None:
        trial = self.start(FOUR_BLOCKS, through=TWO_LISTS, optimizer=PLAIN_SGD)
        trial.train(2, route=ROUTES[route])
        trial.evaluate(route=ROUTES[route])
        trial.train(1)

    @conforms("unit_lists.any-calls")
    @needs_devices(1)
    def test_timing(self) -> None:
        self.check_timing_independence(FOUR_BLOCKS, every_route, through=TWO_LISTS, optimizer=PLAIN_SGD)

    @conforms("autograd.side-outputs")
    def test_member_runs_again_for_a_stored_tensor(self, trigger: bool) -> None:
        stored: list[Tensor] = []  # The oracles' forwards and losses come between the model's two.

        def loss(output: Tensor, phase: float) -> Tensor:
            return Model.loss((output, stored.pop()), phase)

        trial = self.start(partial(Probing, 2), through=FullyShard(lists=TWO_LISTS.lists[:1]))
        trial.train(2, loss=loss if trigger else None, keep=stored.append)

    @conforms("unit_lists.any-calls")
    def test_tied_modules_at_both_ends(self) -> None:
        through = FullyShard(lists=[("embedding", "head")])
        self.start(TiedLM, units=["blocks.0", "blocks.1", "embedding", "head"], through=through).train(3)

    @conforms("unit_lists.any-calls")
    def test_output_is_cast_by_each_member(self) -> None:
        policy = self.api.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
        through = FullyShard({"mp_policy": policy}, lists=TWO_LISTS.lists)
        drive = self.drive(FOUR_BLOCKS, through=through, units=[*through.lists[0], *through.lists[1], "head"])
        drive.evaluate()
        with torch.no_grad():
            self.assertEqual(
                drive.model.blocks[0](torch.ones(1, 11, device=self.device)).dtype, torch.float32
            )

    @conforms("unit_lists.any-calls")
    def test_head_is_called_apart_on_chunks(self) -> None:
        trial = self.start(partial(Headless, 2), **HEAD_IN_A_LIST)
        for _ in range(2):
            trial.accumulate_by(backward_in_chunks)
            if Feature.FULL_GRADS in trial.adapter.features:  # The update shows them to any adapter.
                trial.check_gradients()
            trial.step()
        trial.check_weights()

    @conforms("unit_lists.any-calls")
    @needs_devices(1)
    def test_timing_of_chunks(self) -> None:
        def scenario(drive: Drive) -> None:
            drive.preload(2)
            for _ in range(2):
                drive.accumulate_by(backward_in_chunks)
                drive.step()

        self.check_timing_independence(partial(Headless, 2), scenario, **HEAD_IN_A_LIST)
