"""Device memory while a model is saved and loaded, which must fit wherever training does."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint.state_dict import StateDictOptions

from fsdp_conformance import (
    Drive,
    FSDPTest,
    FullyShard,
    Wrapper,
    conforms,
    for_pytorchs_engines,
    grid,
    helper_options,
    needs_devices,
    recipe,
    state_type,
)
from fsdp_conformance.models import Stack

WIDTH, DEPTH = 128, 16
UNIT = WIDTH * WIDTH * 4
#: One of two ranks' share of the model.
SHARDS = DEPTH * UNIT // 2
#: A unit's gather, its copies and the next one's: a quarter of the model.
IN_FLIGHT = 4 * UNIT
LAYERS = partial(Stack, (WIDTH,) * (DEPTH + 1), bias=False, rows=1)
SGD = recipe(torch.optim.SGD, lr=0.01, momentum=0.5, foreach=False)


def on_the_host(way: str) -> tuple[StateDictOptions, StateDictOptions]:
    saving, loading = helper_options(way)
    return replace(saving, cpu_offload=True), loading


@needs_devices(1)
class StateMemoryTest(FSDPTest):
    def trained(self, through: FullyShard | Wrapper) -> Drive:
        self.meter = self.memory_meter()
        drive = self.drive(LAYERS, through=through, optimizer=SGD)
        drive.train(1)
        drive.evaluate()  # FSDP1 frees zeroed gradients only now. Freed later, they would hide a leak.
        return drive

    def check_phase(self, name: str, action: Callable[[], Any], kept: int = 0, staged: int = 0) -> Any:
        """`kept` is what its result may hold on the device, and `staged` what it may hold meanwhile."""
        before, slack = self.meter.on_device(), UNIT // 4 + self.meter.rounding(2 * DEPTH)
        with self.meter.phase(name) as phase:
            result = action()
        self.meter.check(f"held after {name}", self.meter.on_device() - before, kept + slack, above=before)
        self.meter.check(
            f"the peak of {name}", phase.peak - before, kept + staged + IN_FLIGHT + slack, above=before
        )
        return result


class TestFSDP1(StateMemoryTest):
    def with_type(self, kind: str, orig: bool, to_cpu: bool = True) -> Any:
        sharded = self.trained(Wrapper({"use_orig_params": orig})).sharded
        chosen = state_type(self.api, kind, offload_to_cpu=to_cpu)
        self.api.FullyShardedDataParallel.set_state_dict_type(sharded.module, *chosen)
        return sharded

    @grid(kind=("Full", "Sharded"), orig=(False, True))
    @conforms("state_memory.types")
    def test_weights(self, kind: str, orig: bool) -> None:
        module = self.with_type(kind, orig).module
        saved = self.check_phase("saving", module.state_dict)
        self.check_phase("loading", partial(module.load_state_dict, saved))

    @grid(kind=("Full", "Sharded"), orig=(False, True))
    @conforms("state_memory.types")
    def test_optimizer(self, kind: str, orig: bool) -> None:
        sharded, fsdp = self.with_type(kind, orig), self.api.FullyShardedDataParallel
        saved = self.check_phase("saving", partial(fsdp.optim_state_dict, sharded.module, sharded.optimizer))
        load = partial(fsdp.optim_state_dict_to_load, sharded.module, sharded.optimizer, saved)
        self.check_phase("loading", load, kept=SHARDS)

    @grid(orig=(False, True))
    @conforms("state_memory.types")
    def test_loaded_optimizer_lets_go_of_the_full_state(self, orig: bool) -> None:
        sharded, fsdp = self.with_type("Full", orig, to_cpu=False), self.api.FullyShardedDataParallel
        before = self.meter.on_device()
        saved = fsdp.optim_state_dict(sharded.module, sharded.optimizer)
        fsdp.optim_state_dict_to_load(sharded.module, sharded.optimizer, saved, load_directly=True)
        del saved
        self.meter.check("held after loading", self.meter.on_device() - before, UNIT, above=before)

    @grid(orig=(False, True))
    @conforms("state_memory.types")
    def test_summoning_to_the_host(self, orig: bool) -> None:
        module: Any = self.trained(Wrapper({"use_orig_params": orig})).sharded.module
        summoned = module.summon_full_params(module, writeback=False, offload_to_cpu=True)
        self.check_phase("summoning", summoned.__enter__)
        summoned.__exit__(None, None, None)


class TestHelpers(StateMemoryTest):
    @grid(way=("sharded", "full", "broadcast"))
    @conforms("state_memory.helpers")
    def test_weights(self, way: str) -> None:
        drive = self.trained(FullyShard())
        saving, loading = on_the_host(way)
        saved = self.check_phase("saving", partial(helpers.get_model_state_dict, drive.model, options=saving))
        saved = self.exchange(saved)[0] if way == "full" else saved
        self.check_phase(
            "loading",
            lambda: helpers.set_model_state_dict(drive.model, {**saved}, options=loading),
            staged=SHARDS if way == "full" else 0,
        )

    @grid(way=("sharded", "full", "broadcast"))
    @conforms("state_memory.helpers")
    @for_pytorchs_engines()
    def test_optimizer(self, way: str) -> None:
        drive = self.trained(FullyShard())
        (saving, loading), pair = on_the_host(way), (drive.model, drive.sharded.optimizer)
        saved = self.check_phase("saving", partial(helpers.get_optimizer_state_dict, *pair, options=saving))
        saved = self.exchange(saved)[0] if way == "full" else saved
        load = partial(helpers.set_optimizer_state_dict, *pair, saved, options=loading)
        self.check_phase("loading", load, kept=SHARDS)

    @grid(way=("full", "broadcast"))
    @conforms("state_memory.helpers")
    @for_pytorchs_engines()
    def test_weights_into_a_meta_model(self, way: str) -> None:
        self.meter, model = self.memory_meter(), LAYERS()
        saved = model.state_dict() if way == "full" or self.rank == 0 else {}
        for unit in (*model.to("meta").layers, model):
            self.api.fully_shard(unit)
        load = partial(helpers.set_model_state_dict, model, saved, options=helper_options(way)[1])
        self.check_phase("loading", load, kept=SHARDS)
