"""`fully_shard` with settings that differ from unit to unit, and its methods on units without parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_conformance import FSDPTest, FullyShard, conforms, grid, needs_devices
from fsdp_conformance.models import MLP, Block, Stack


def units_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "unshard")]


def prefetch_each_other(model: nn.Module) -> None:
    inner = units_of(model)[1:]
    for position, unit in enumerate(inner):
        unit.set_modules_to_forward_prefetch(inner[position + 1 :])
        unit.set_modules_to_backward_prefetch(inner[:position])


def unshard_all(model: nn.Module) -> None:
    for handle in [unit.unshard(async_op=True) for unit in units_of(model)]:
        handle.wait()
    for unit in units_of(model):
        unit.reshard()


def restate_defaults(model: Any) -> None:
    for unit in units_of(model):
        unit.set_gradient_divide_factor(torch.distributed.get_world_size())
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_unshard_in_backward(True)
        unit.set_requires_all_reduce(True)
        unit.set_reshard_after_backward(True)
        unit.set_reshard_after_forward(True)


METHODS: dict[str, Callable[[Any], None]] = {
    "prefetch": prefetch_each_other,
    "unshard": unshard_all,
    "setters": restate_defaults,
}


class Projecting(Block):
    def project(self, x: Tensor, *, gain: float) -> Tensor:
        return self.forward(x) * gain


class CallingMethods(MLP):
    def __init__(self) -> None:
        super().__init__(depth=0)
        self.blocks.extend([Projecting(), Projecting()])

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        first, second = cast(list[Projecting], self.blocks)
        return self.head(second.project(first.project(self.stem(x), gain=0.5), gain=0.75))


def with_empty_units() -> Stack:
    model = Stack()
    model.layers.insert(1, nn.Identity())
    model.units = ["layers.0", "layers.1", "layers.2"]
    return model


class TestUnitSettings(FSDPTest):
    def train_with(self, special: str, own: dict[str, Any]) -> None:
        """`special`, the root or one block, gets these arguments, and the other units the defaults."""

        def shard(model: Any) -> nn.Module:
            mesh = init_device_mesh(self.device.type, (self.world_size,))
            chosen = model if special == "root" else model.blocks[1]
            for unit in (*model.blocks, model):
                self.api.fully_shard(unit, **{"mesh": mesh} | (own if unit is chosen else {}))
            return model

        trial = self.start_wrapped(MLP, shard)
        trial.train(1, syncs=(True, True))
        trial.evaluate()
        trial.train(1)

    @grid(special=("root", "block"))
    @conforms("unit_settings.own")
    @needs_devices(1)
    def test_one_unit_is_offloaded(self, special: str) -> None:
        self.train_with(special, {"offload_policy": self.api.CPUOffloadPolicy()})

    @grid(special=("root", "block"), replicas=(2, 4), world_size=(4,))
    @conforms("unit_settings.own")
    def test_one_unit_has_replicas(self, special: str, replicas: int) -> None:
        mesh = init_device_mesh(self.device.type, (replicas, 4 // replicas), mesh_dim_names=("copy", "shard"))
        self.train_with(special, {"mesh": mesh})

    @grid(listed=(False, True))
    @conforms("unit_settings.method")
    def test_method_of_an_inner_unit(self, listed: bool) -> None:
        def register(model: Any) -> None:
            for block in model.blocks:
                self.api.register_fsdp_forward_method(block, "project")

        through = FullyShard(configure=register, lists=[("blocks.0", "blocks.1")] if listed else [])
        self.start(CallingMethods, through=through).train(2)

    @grid(methods=METHODS)
    @conforms("unit_settings.empty")
    def test_methods_of_units_without_parameters(self, methods: str) -> None:
        trial = self.start(with_empty_units, through=FullyShard(configure=METHODS[methods]))
        trial.train(1)
        METHODS[methods](trial.model)
        trial.train(2)

    @grid(mode=("no_grad", "inference_mode"))
    @conforms("unit_settings.first-unshard")
    def test_first_unshard_without_gradients(self, mode: str) -> None:
        self.start(MLP, through=FullyShard(configure=getattr(torch, mode)()(unshard_all))).train(2)

    @grid([{"world_size": 1}, {}, {"replicas": 2}], sums=(False, True))
    @conforms("unit_settings.lean")
    @needs_devices(1)
    def test_peak_with_a_divide_factor(self, sums: bool, replicas: int | None = None) -> None:
        meter, width = self.memory_meter(), 128
        drive = self.drive(
            partial(Stack, (width,) * 2, bias=False, rows=1), through=FullyShard(), replicas=replicas
        )

        def peak() -> int:
            drive.train(1)
            with meter.phase("a microbatch") as phase:
                drive.accumulate()
            drive.step()
            return phase.peak

        usual = peak()
        drive.model.layers[0].set_gradient_divide_factor(4.0)
        drive.model.layers[0].set_force_sum_reduction_for_comms(sums)
        meter.check("the peak's growth", peak() - usual, width * width, above=usual)
