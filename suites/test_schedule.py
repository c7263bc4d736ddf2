"""When `fully_shard` gathers, frees and waits. A fault here costs time or memory, and changes no result."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from fsdp_conformance import (
    Collective,
    Drive,
    FSDPTest,
    FullyShard,
    Precision,
    all_gather_single,
    conforms,
    grid,
    needs_api,
    needs_devices,
    recipe,
    reduce_scatter_single,
)
from fsdp_conformance.models import Stack

WIDTHS = (8, 12, 4, 16, 20, 24)
#: The size of each layer's gather, with or without its bias, by which it is known.
LAYER_OF = {4 * b * (a + bias): index for index, (a, b) in enumerate(pairwise(WIDTHS)) for bias in (0, 1)}
UNITS = [f"layers.{index}" for index in range(5)]
LEAN_SGD = recipe(torch.optim.SGD, lr=0.01, foreach=False)


class Layers(Stack):
    def __init__(self, recompute: bool = False) -> None:
        super().__init__(WIDTHS)
        self.recompute = recompute

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = (checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x)).tanh()
        return x


def gathered(seen: list[Collective]) -> list[int]:
    return [LAYER_OF[c.nbytes] for c in seen if c.kind == "all_gather" and c.nbytes in LAYER_OF]


def when_computing_gradients(layer: nn.Module, note: Callable[[], object]) -> None:
    """After the engine's own hooks, which are on the output that the layer returns."""
    forward = layer.forward

    def watched(x: Tensor) -> Tensor:
        y = forward(x)
        y.register_hook(lambda _: note() and None)
        return y * 1

    layer.forward = watched


def interrupt(*_: object) -> None:
    raise TimeoutError


def fail_and_reset(register: str, model: Any, device: torch.device) -> None:
    with getattr(model.layers[2], register)(interrupt), suppress(TimeoutError):
        model(torch.ones(1, WIDTHS[0], device=device)).sum().backward()
    model.reset_iter_state()


def call_the_last_layer(model: Any, device: torch.device) -> None:
    """Between the root's two passes, as a loss in chunks does."""
    output = model(torch.ones(1, WIDTHS[0], device=device))
    model.layers[-1](torch.ones(1, WIDTHS[-2], device=device, requires_grad=True)).sum().backward()
    output.sum().backward()


#: name -> something between two steps that leaves a pass or a list unfinished
DETOURS: dict[str, Callable[[Any, torch.device], None]] = {
    "failed_forward": partial(fail_and_reset, "register_forward_pre_hook"),
    "failed_backward": partial(fail_and_reset, "register_full_backward_pre_hook"),
    "part_of_a_list": call_the_last_layer,
}


class TestGathers(FSDPTest):
    def gathers_of_a_step(self, drive: Drive) -> tuple[list[int], list[int]]:
        drive.train(1)
        with self.collectives() as in_forward:
            forward = drive.forward()
        with self.collectives(may_be_empty=True) as in_backward:
            drive.backward(forward)
        return gathered(in_forward), gathered(in_backward)

    @grid(reshard=("default", "yes", "no", "set_later", "whole_world"))
    @conforms("schedule.root")
    def test_root(self, reshard: str) -> None:
        """The last layer is the root's."""
        value = {"yes": True, "no": False, "whole_world": self.world_size}.get(reshard)
        drive = self.drive(Layers, units=UNITS[:4], through=FullyShard({"reshard_after_forward": value}))
        if reshard == "set_later":
            drive.model.set_reshard_after_forward(True)
        due = {"default": [3, 2, 1, 0], "no": []}.get(reshard, [4, 3, 2, 1, 0])
        self.assertEqual(self.gathers_of_a_step(drive), ([4, 0, 1, 2, 3], due))

    @grid(recompute=(False, True))
    @conforms("schedule.once")
    def test_once_in_each_pass(self, recompute: bool) -> None:
        drive = self.drive(partial(Layers, recompute), through=FullyShard())
        self.assertEqual(self.gathers_of_a_step(drive), ([0, 1, 2, 3, 4], [4, 3, 2, 1, 0]))

    @conforms("schedule.once")
    def test_recompute_does_not_prefetch(self) -> None:
        drive = self.drive(partial(Layers, recompute=True), through=FullyShard())
        for layer, following in pairwise(drive.model.layers):
            layer.set_modules_to_forward_prefetch([following])
        self.assertEqual(self.gathers_of_a_step(drive), ([0, 1, 2, 3, 4], [4, 3, 2, 1, 0]))

    @grid(event=DETOURS)
    @conforms("schedule.once")
    @needs_api("FSDPModule.reset_iter_state")
    def test_same_gathers_after(self, event: str) -> None:
        def sizes_gathered() -> list[int]:
            with self.collectives() as seen:
                drive.train(1)
            return sorted(c.nbytes for c in seen if c.kind == "all_gather")

        drive = self.drive(Layers, through=FullyShard(lists=[UNITS[3:]]))
        drive.train(1)
        before = sizes_gathered()
        DETOURS[event](drive.model, self.device)
        drive.zero_grad()
        self.assertEqual(sizes_gathered(), before)

    @grid(route=((0, 1, 2, 3), (0, 2, 3), (1, 0, 3, 2), (0, 1, 1, 3)))
    @conforms("schedule.once")
    def test_lists_are_gathered_and_freed(self, route: tuple[int, ...]) -> None:
        class Routed(Stack):
            def forward(self, x: Tensor) -> Tensor:
                for index in route:
                    x = self.layers[index](x).tanh()
                return x

        drive = self.drive(partial(Routed, (8,) * 5), through=FullyShard(lists=[UNITS[:2], UNITS[2:4]]))
        for _ in range(2):
            forward = drive.forward()
            whole = [name for name, p in drive.model.named_parameters() if not hasattr(p, "placements")]
            self.assertEqual(whole, [], "parameters that are unsharded after the forward")
            with self.collectives() as seen:
                drive.backward(forward)
            visits = 3 if route.count(1) > 1 else 2
            counts = sum(c.kind == "all_gather" for c in seen), sum(c.scatters_sums for c in seen)
            self.assertLessEqual(max(counts), visits, "gathers or reductions in backward")
            drive.step()

    @grid(listed=(False, True), sync=(False, True))
    @conforms("schedule.in-turn")
    def test_only_the_running_unit_is_whole(self, listed: bool, sync: bool) -> None:
        drive = self.drive(Layers, through=FullyShard(lists=[UNITS[1:3]] if listed else []))
        layers, found = drive.model.layers, []

        def note(*_: object) -> None:
            found.append([i for i, layer in enumerate(layers) if not hasattr(layer.weight, "placements")])

        for layer in layers:
            layer.register_forward_pre_hook(note)
            when_computing_gradients(layer, note)
        drive.accumulate(last=False, sync=sync)
        note()
        due = [[1, 2] if listed and index in (1, 2) else [index] for index in range(len(layers))]
        self.assertEqual(found, [*due, *due[::-1], []], "unsharded layers when each computes, and at the end")

    def check_prefetches(self, drive: Drive, per_unit: int = 1) -> None:
        """In two steps of two microbatches, since what records the order has to be reset in between."""
        counts: list[int] = []
        for layer in drive.model.layers:
            when_computing_gradients(layer, lambda: counts.append(gathers_so_far()))

        def gathers_so_far() -> int:
            return sum(c.kind == "all_gather" for c in self.collectives_so_far())

        for _ in range(2):
            for last in (False, True):
                forward = drive.forward()
                counts[:] = [gathers_so_far()]
                drive.backward(forward, last=last)
                found = [(count - counts[0]) / per_unit for count in (*counts[1:], gathers_so_far())]
                self.assertEqual(
                    found, [2, 3, 4, 5, 5, 5], "units gathered when each computes, and at the end"
                )
            drive.step()

    @conforms("schedule.next-unit")
    def test_backward_prefetches_the_next_unit(self) -> None:
        self.check_prefetches(self.drive(Layers, through=FullyShard()))

    @grid(world_size=(4,))
    @conforms("schedule.next-unit")
    @needs_api("ShardPlacementResult")
    def test_prefetch_of_units_with_two_meshes(self) -> None:
        mesh = init_device_mesh(self.device.type, (2, 2), mesh_dim_names=("copies", "experts"))
        own = self.api.ShardPlacementResult(Shard(0), self.api.HSDPMeshInfo(mesh, 1, 0))
        through = FullyShard({"shard_placement_fn": lambda p: own if p.dim() == 2 else None})
        self.check_prefetches(self.drive(Layers, through=through), per_unit=2)


class Announced:
    """A collective of a layer's own, which first says that it is about to start."""

    def __init__(self, announce: Callable[[], object]) -> None:
        self.announce = announce

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any = None, async_op: bool = False
    ) -> Any:
        self.announce()
        if op is None:
            return all_gather_single(output_tensor, input_tensor, group, async_op)
        return reduce_scatter_single(output_tensor, input_tensor, op, group, async_op)


#: name -> two things that need not wait for each other, each as its kind, its layer and its turn in a step
OVERLAPS = {
    "gather_and_forward": (("forward", 1, 1), ("gather", 2, 1)),
    "gather_and_backward": (("gather", 1, 2), ("backward", 2, 1)),
    "reduction_and_backward": (("reduce", 2, 1), ("backward", 1, 1)),
    "reduction_and_gather": (("reduce", 2, 1), ("gather", 0, 2)),
}


@needs_devices(1)
class TestOverlap(FSDPTest):
    @grid([*({"pair": pair} for pair in OVERLAPS), {"pair": "reduction_and_backward", "listed": True}])
    @conforms("schedule.overlap")
    def test_side_by_side(self, pair: str, listed: bool = False) -> None:
        drive = self.drive(Layers, through=FullyShard(lists=[UNITS[2:4]] if listed else []))
        marks: list[Callable[[], None]] = []
        turns = Counter[tuple[str, int]]()

        def happens(kind: str, index: int, *_: object) -> None:
            turns[kind, index] += 1
            if marks and (kind, index, turns[kind, index]) in OVERLAPS[pair]:
                marks.pop(0)()

        for index, layer in [*enumerate(drive.model.layers)][::-1]:  # A list goes by its first layer.
            layer.set_custom_all_gather(Announced(partial(happens, "gather", index)))
            layer.set_custom_reduce_scatter(Announced(partial(happens, "reduce", index)))
            layer.register_forward_pre_hook(partial(happens, "forward", index))
            when_computing_gradients(layer, partial(happens, "backward", index))
        drive.train(1)
        drive.preload(1)

        def scenario(*both: Callable[[], None]) -> None:
            turns.clear()
            marks.extend(both)
            drive.accumulate()

        self.assertTrue(self.overlaps(scenario), "the second waits for the first")


WIDTH, DEPTH = 128, 6
UNIT = WIDTH * WIDTH * 4
BF16 = Precision(torch.bfloat16, torch.float32)
#: name -> the setup, and the setters that are given False before the first of two microbatches
TUNINGS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "plain": ({}, ()),
    "neighbours": ({"through": FullyShard({"reshard_after_forward": 2})}, ()),
    "lists": ({"through": FullyShard(lists=[UNITS[:2], UNITS[2:]])}, ()),
    "columns": ({"through": FullyShard({"shard_placement_fn": lambda _: Shard(1)})}, ()),
    "deferred_all_reduce": ({"replicas": 2, "precision": BF16}, ("set_requires_all_reduce",)),
    "all_in_the_last": (
        {"precision": BF16},
        ("set_reshard_after_backward", "set_requires_gradient_sync", "set_is_last_backward"),
    ),
}


@needs_devices(1)
class TestMemory(FSDPTest):
    world_size = 4

    def tuned(self, tuning: str) -> Drive:
        self.meter = self.memory_meter()
        setup = {"through": FullyShard(), "optimizer": LEAN_SGD} | TUNINGS[tuning][0]
        drive = self.drive(partial(Stack, (WIDTH,) * (DEPTH + 1), bias=False, rows=1), **setup)
        self.shards = drive.model_bytes * (drive.setup.replicas or 1) // self.world_size
        return drive

    def check_held(self, when: str, due: int) -> None:
        """The slack is for activations, and is less than any buffer of a unit."""
        slack = UNIT // 8 + self.meter.rounding(2)
        self.meter.check(f"held {when}, beyond what is due", self.meter.on_device() - due, slack, above=due)

    @grid(tuning=TUNINGS)
    @conforms("schedule.freed")
    def test_only_shards_between_passes(self, tuning: str) -> None:
        drive = self.tuned(tuning)
        for _ in range(2):
            forward = drive.forward()
            kept = drive.model_bytes // 2 if tuning == "neighbours" else 0
            self.check_held("after a forward", self.shards + kept)
            for setter in TUNINGS[tuning][1]:
                getattr(drive.model, setter)(False)
            drive.backward(forward, last=False)
            for setter in TUNINGS[tuning][1]:
                getattr(drive.model, setter)(True)
            del forward
            drive.accumulate()
            self.check_held("after the last backward", 2 * self.shards)
            drive.step()

    @grid(tuning=("plain", "lists", "deferred_all_reduce"), where=("forward", "backward"))
    @conforms("schedule.freed")
    @needs_api("FSDPModule.reset_iter_state")
    def test_only_shards_after_a_reset(self, tuning: str, where: str) -> None:
        drive = self.tuned(tuning)
        layer = drive.model.layers[3]
        if where == "forward":
            layer.register_forward_pre_hook(interrupt)
        when_computing_gradients(layer, interrupt)
        with suppress(TimeoutError):
            drive.model(torch.ones(1, WIDTH, device=self.device)).sum().backward()
        drive.model.reset_iter_state()
        drive.zero_grad()
        self.check_held("after the reset", self.shards)
