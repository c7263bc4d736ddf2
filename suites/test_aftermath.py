"""Whatever a program does between ordinary steps, the engine returns to where it would have been without.

Each event meets each monitor, under both APIs. The twin of a model has only ordinary steps.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.utils.checkpoint import checkpoint

from fsdp_conformance import (
    Drive,
    Feature,
    FSDPTest,
    FullyShard,
    Wrapper,
    conforms,
    grid,
    needs_devices,
    needs_features,
    recipe,
)
from fsdp_conformance.models import Stack

WIDTH, DEPTH = 128, 4
UNIT = WIDTH * WIDTH * 4
SGD = recipe(torch.optim.SGD, lr=0.01, momentum=0.5, foreach=False)
Run = Callable[[nn.Module, Tensor], Tensor]


class Layers(Stack):
    def __init__(self) -> None:
        super().__init__((WIDTH,) * (DEPTH + 1), bias=False, rows=1)

    def forward(self, x: Tensor, run: Run = lambda layer, x: layer(x), depth: int = DEPTH) -> Tensor:
        for layer in self.layers[:depth]:
            x = run(layer, x).tanh()
        return x


#: name -> how the model calls a layer
RECOMPUTATIONS: dict[str, Run] = {
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
}


def ones(drive: Drive) -> Tensor:
    return torch.ones(1, WIDTH, device=drive.rank.device, requires_grad=True)


def head_in_chunks(drive: Drive) -> None:
    hidden = drive.sharded.module(ones(drive), depth=DEPTH - 1)
    torch.cat([drive.model.layers[-1](hidden * scale) for scale in (1, 2)]).sum().backward()


def head_after_the_model(drive: Drive) -> None:
    drive.model.layers[-1](drive.sharded.module(ones(drive))).sum().backward()


def through_the_helpers(drive: Drive, **options: Any) -> None:
    chosen, pair = helpers.StateDictOptions(**options), (drive.sharded.module, drive.sharded.optimizer)
    weights, state = helpers.get_state_dict(*pair, options=chosen)
    helpers.set_state_dict(*pair, model_state_dict=weights, optim_state_dict=state, options=chosen)


def frozen_for_a_pass(drive: Drive) -> None:
    drive.set_requires_grad("layers.1", False)
    drive.accumulate()
    drive.set_requires_grad("layers.1", True)


EVENTS: dict[str, Callable[[Drive], object]] = {
    "evaluations": lambda drive: [drive.evaluate() for _ in range(2)],
    "two_forwards": lambda drive: drive.backward(drive.forward(), drive.forward()),
    "no_sync": lambda drive: drive.accumulate_all((False, True)),
    "frozen_for_a_pass": frozen_for_a_pass,
    "checkpoint": lambda drive: drive.accumulate(run=RECOMPUTATIONS["checkpoint"]),
    "reentrant": lambda drive: drive.accumulate(run=RECOMPUTATIONS["reentrant"], input_grad=True),
    "unit_twice": lambda drive: drive.accumulate(run=lambda layer, x: layer(layer(x))),
    "head_in_chunks": head_in_chunks,
    "head_after_the_model": head_after_the_model,
    "full_state": lambda drive: drive.sharded.load_full_state(drive.state()),
    "helpers": through_the_helpers,
    "helpers_full": partial(through_the_helpers, full_state_dict=True),
}
#: FSDP1 has no lists of modules, and takes no call of a unit from outside its root.
FOR_BOTH = [event for event in EVENTS if not event.startswith("head")]
FSDP2_ROWS = [{"api": "fsdp2", "event": event} for event in EVENTS] + [
    {"api": "fsdp2_lists", "event": event} for event in EVENTS if event not in FOR_BOTH
]


def prefetch_the_next(model: Any) -> None:
    for index in range(DEPTH - 1):
        model.layers[index].set_modules_to_forward_prefetch([model.layers[index + 1]])


APIS = {
    "fsdp2": FullyShard(),
    "fsdp2_lists": FullyShard(lists=[(f"layers.{DEPTH - 2}", f"layers.{DEPTH - 1}")]),
    "fsdp1": Wrapper({"forward_prefetch": True}),
}
#: name -> the API without prefetching in forward, and with it
PREFETCHES = {
    "fsdp2": (FullyShard(), FullyShard(configure=prefetch_the_next)),
    "fsdp1": (Wrapper(), Wrapper({"forward_prefetch": True})),
}


def unshard_by_hand(drive: Drive) -> None:
    for layer in drive.model.layers:
        layer.unshard()
        layer.reshard()


def count_hooks(model: nn.Module) -> int:
    tables = [
        table for each in model.modules() for name, table in vars(each).items() if name.endswith("_hooks")
    ]
    tables += [p._backward_hooks for p in model.parameters()]
    return sum(len(table or ()) for table in tables)


class AftermathTest(FSDPTest):
    def after(self, event: str, api: str, steps_before: int) -> Drive:
        drive = self.drive(Layers, through=APIS[api], optimizer=SGD)
        drive.train(steps_before)
        EVENTS.get(event, id)(drive)
        drive.zero_grad()
        return drive

    def schedule_of(self, drive: Drive) -> list[dict[str, int]]:
        """How many collectives a step has issued whenever a layer has computed, in forward and backward."""

        def note(*_: object) -> None:
            issued = self.collectives_so_far()[start:]
            found.append(dict(Counter(c.kind for c in issued if "float" in c.dtype)))

        def run(layer: nn.Module, x: Tensor) -> Tensor:
            (y := layer(x)).register_hook(note)
            note()
            return y

        drive.train(1)  # An engine may prefetch by the order of its last pass.
        start, found = len(self.collectives_so_far()), list[dict[str, int]]()
        drive.train(1, run=run)
        note()
        drive.close()
        return found

    def compare_schedules(self, api: str, event: str) -> None:
        due = self.schedule_of(self.after("nothing", api, 0))
        found = [self.schedule_of(self.after(event, api, steps_before)) for steps_before in (0, 1)]
        self.assertEqual(found, [due, due], "with the event before the first step, and after it")

    def compare_memory(self, api: str, event: str) -> None:
        meter, twin = self.memory_meter(), self.after("nothing", api, 1)
        due = meter.on_device()
        twin.close()
        left, drive = meter.on_device(), self.after(event, api, 1)
        meter.check("held beyond the twin's", meter.on_device() - left - due, UNIT // 8, above=due)
        drive.train(1)
        drive.close()
        meter.check("left of the deleted model, beyond the twin's", meter.on_device() - 2 * left, UNIT // 8)

    def compare_hooks(self, api: str, events: Sequence[Callable[[Drive], object]]) -> None:
        drive, counts = self.drive(Layers, through=APIS[api], optimizer=SGD), []
        for _ in range(2):
            for event in events:
                drive.train(1)
                event(drive)
                drive.zero_grad()
            counts.append(count_hooks(drive.sharded.module))
        self.assertEqual(counts[1], counts[0], "hooks after two rounds of events, and after one")

    def compare_gathers(self, api: str, recomputation: str) -> None:
        counts = []
        for through in PREFETCHES[api]:
            drive = self.drive(Layers, through=through)
            for _ in range(2):
                with self.collectives() as seen:
                    drive.train(1, run=RECOMPUTATIONS[recomputation], input_grad=True)
            counts.append(sum(c.kind == "all_gather" for c in seen))
        self.assertEqual(counts[1], counts[0], "gathers with prefetching, and without")


class TestAftermathOfFSDP2(AftermathTest):
    @grid(FSDP2_ROWS)
    @conforms("aftermath.schedule")
    @needs_features(Feature.COMMUNICATION)
    def test_schedule(self, api: str, event: str) -> None:
        self.compare_schedules(api, event)

    @grid(FSDP2_ROWS)
    @conforms("aftermath.memory")
    @needs_features(Feature.BOUNDED_MEMORY)
    @needs_devices(1)
    def test_memory(self, api: str, event: str) -> None:
        self.compare_memory(api, event)

    @conforms("aftermath.memory")
    def test_hooks_do_not_pile_up(self) -> None:
        self.compare_hooks("fsdp2", [*EVENTS.values(), unshard_by_hand])

    @grid(api=("fsdp2",), recomputation=RECOMPUTATIONS)
    @conforms("aftermath.schedule")
    @needs_features(Feature.COMMUNICATION)
    def test_prefetching_adds_no_gather(self, api: str, recomputation: str) -> None:
        self.compare_gathers(api, recomputation)


class TestAftermathOfFSDP1(AftermathTest):
    @grid(api=("fsdp1",), event=FOR_BOTH)
    @conforms("aftermath.wrapper-schedule")
    @needs_features(Feature.COMMUNICATION)
    def test_schedule(self, api: str, event: str) -> None:
        self.compare_schedules(api, event)

    @grid(api=("fsdp1",), event=FOR_BOTH)
    @conforms("aftermath.wrapper-memory")
    @needs_features(Feature.BOUNDED_MEMORY)
    @needs_devices(1)
    def test_memory(self, api: str, event: str) -> None:
        self.compare_memory(api, event)

    @conforms("aftermath.wrapper-memory")
    def test_hooks_do_not_pile_up(self) -> None:
        self.compare_hooks("fsdp1", [EVENTS[name] for name in FOR_BOTH])

    @grid(api=("fsdp1",), recomputation=RECOMPUTATIONS)
    @conforms("aftermath.wrapper-schedule")
    @needs_features(Feature.COMMUNICATION)
    def test_prefetching_adds_no_gather(self, api: str, recomputation: str) -> None:
        self.compare_gathers(api, recomputation)
