"""What `fully_shard` does to a module, through the implementation's own API."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from fsdp_conformance import Drive, FSDPTest, FSDPTestMultiThread, conforms, grid, needs_devices
from fsdp_conformance.models import MLP, Block, Stack

#: misuse -> (the exception's type, its key words)
ERRORS = {
    "twice": (AssertionError, "can only be applied to a module once"),
    "module_list": (ValueError, "does not support containers that do not implement forward"),
    "module_dict": (ValueError, "does not support containers that do not implement forward"),
    "deepcopy": (AssertionError, "does not support deepcopy"),
}


class TestStateApi(FSDPTestMultiThread):
    def setUp(self) -> None:
        self.mesh = init_device_mesh(self.device.type, (self.world_size,))

    def shard(self, module: nn.Module) -> Any:
        self.api.fully_shard(module, mesh=self.mesh)
        return module

    def misuse(self, name: str) -> Callable[[], object]:
        sharded = self.shard(Block())
        return {
            "twice": lambda: self.shard(sharded),
            "module_list": lambda: self.shard(nn.ModuleList([Block()])),
            "module_dict": lambda: self.shard(nn.ModuleDict({"block": Block()})),
            "deepcopy": lambda: copy.deepcopy(sharded),
        }[name]

    @conforms("state_api.distinct")
    def test_each_call_makes_a_state(self) -> None:
        model = MLP()
        units = [self.shard(module) for module in (*model.blocks, model)]
        states = [self.api.fully_shard.state(unit) for unit in units]
        self.assertNotIn(None, states)
        self.assertEqual(len(set(map(id, states))), len(units))
        self.assertIs(self.api.fully_shard.state(model), states[-1])
        self.assertIsNone(self.api.fully_shard.state(model.stem))

    @conforms("state_api.once")
    def test_second_call(self) -> None:
        self.assertRaises(AssertionError, self.misuse("twice"))

    @conforms("state_api.class-swap")
    def test_only_the_modules_class_is_swapped(self) -> None:
        block, other = self.shard(Block()), Block()
        self.assertIsInstance(block, Block)
        self.assertIsInstance(block, self.api.FSDPModule)
        self.assertExpectedInline(type(block).__name__, """FSDPBlock""")
        self.assertEqual([type(block.up), type(other)], [nn.Linear, Block])
        self.assertNotIsInstance(other, self.api.FSDPModule)

    @conforms("state_api.class-swap")
    def test_slice_of_a_sequential_is_plain(self) -> None:
        sequential = self.shard(nn.Sequential(Block(), Block(), Block()))
        self.assertIsInstance(sequential, self.api.FSDPModule)
        self.assertIs(type(sequential[:2]), nn.Sequential)
        self.assertEqual(list(sequential[:2]), list(sequential)[:2])

    @grid(container=("module_list", "module_dict"))
    @conforms("state_api.containers")
    def test_container_without_forward(self, container: str) -> None:
        self.assertRaises(ValueError, self.misuse(container))

    @conforms("state_api.deepcopy")
    def test_deepcopy(self) -> None:
        self.assertRaises(AssertionError, self.misuse("deepcopy"))

    @grid(misuse=ERRORS)
    @conforms("state_api.wording")
    def test_wording(self, misuse: str) -> None:
        self.assertRaisesRegex(*ERRORS[misuse], self.misuse(misuse))

    def shard_blocks(self, model: Any) -> nn.Module:
        for block in model.blocks:
            self.shard(block)
        return self.shard(model)

    @conforms("state_api.methods")
    def test_defaults_train(self) -> None:
        trial = self.start_wrapped(MLP, self.shard_blocks)
        trial.train(2, syncs=(True, True))
        trial.evaluate()
        trial.train(2)

    @conforms("state_api.methods")
    def test_unshard_and_reshard(self) -> None:
        trial = self.start_wrapped(MLP, self.shard_blocks)
        block = trial.model.blocks[1]
        for _ in range(2):
            expected = {"weight": trial.state()["blocks.1.up.weight"]}
            block.unshard()
            self.compare.identical("unsharded", {"weight": block.up.weight}, expected)
            block.reshard()
            trial.train(1)

    @conforms("state_api.methods")
    def test_resharding_changes_between_steps(self) -> None:
        trial = self.start_wrapped(MLP, self.shard_blocks)
        for reshard in (False, True, False):
            trial.model.set_reshard_after_forward(reshard)
            trial.accumulate()
            trial.step()
        trial.check_weights()

    @conforms("state_api.methods")
    def test_bad_group_size_is_refused(self) -> None:
        with self.assertRaises(ValueError):
            self.api.fully_shard(Block(), mesh=self.mesh, reshard_after_forward=self.world_size + 1)

    @conforms("state_api.methods")
    def test_ignored_params(self) -> None:
        block = Block().to(self.device)
        bias = block.down.bias
        self.api.fully_shard(block, mesh=self.mesh, ignored_params={bias})
        block(torch.ones(1, 11, device=self.device)).sum().mul(self.rank + 1).backward()
        self.assertIs(block.down.bias, bias)
        found = {} if bias.grad is None else {"bias": bias.grad}
        self.compare.identical("own gradient", found, {"bias": torch.full((11,), self.rank + 1.0)})


def even_stack() -> Stack:
    """Only the first dimension need be shardable unevenly."""
    return Stack((8, 12, 4, 16, 8, 12))


def by_columns(parameter: nn.Parameter) -> Shard:
    return Shard(parameter.dim() - 1)


#: name -> keywords of `fully_shard`
KEYWORDS: dict[str, dict[str, Any]] = {
    "reshard_to_one": {"reshard_after_forward": 1},
    "reshard_to_two": {"reshard_after_forward": 2},
    "by_columns": {"shard_placement_fn": by_columns},
}
#: name -> the setters that are given False before each microbatch but the last, which gets True
DEFERRALS = {
    "whole_between_microbatches": ("set_reshard_after_backward",),
    "all_in_the_last": ("set_reshard_after_backward", "set_requires_gradient_sync", "set_is_last_backward"),
    "replicas_sum_last": ("set_requires_all_reduce",),
}
TUNINGS = (*KEYWORDS, *DEFERRALS, "grouped", "explicit_prefetch", "divide_factor")


class TestTuning(FSDPTest):
    world_size = 4

    def shard(self, tuning: str, model: Any) -> nn.Module:
        shape = (2, 2) if tuning == "replicas_sum_last" else (4,)
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        layers = list(model.layers[1:])
        for unit in (layers[:2], layers[2:], model) if tuning == "grouped" else (*layers, model):
            self.api.fully_shard(unit, mesh=mesh, **KEYWORDS.get(tuning, {}))
        if tuning == "explicit_prefetch":
            for index, layer in enumerate(layers):
                layer.set_modules_to_forward_prefetch(layers[index + 1 : index + 3])
                layer.set_modules_to_backward_prefetch(layers[:index][::-1][:2])
        if tuning == "divide_factor":
            for unit in (*layers, model):
                unit.set_force_sum_reduction_for_comms(True)
                unit.set_gradient_divide_factor(3.0 * self.world_size)
            model.register_full_backward_pre_hook(lambda _, gradients: (3 * gradients[0],))
        return model

    def train(self, tuning: str, drive: Drive) -> None:
        drive.preload(10)
        for step in range(3):
            for last in (False, False, True):
                for setter in DEFERRALS.get(tuning, ()):
                    getattr(drive.model, setter)(last)
                drive.accumulate(last=last)
            drive.step()
            if step == 1:
                drive.evaluate()

    @grid(tuning=TUNINGS)
    @conforms("state_api.tuning")
    def test_results(self, tuning: str) -> None:
        trial = self.start_wrapped(even_stack, partial(self.shard, tuning))
        self.train(tuning, trial)
        trial.check_weights()

    @grid(tuning=TUNINGS)
    @conforms("state_api.tuning")
    @needs_devices(1)
    def test_timing(self, tuning: str) -> None:
        self.check_timing_independence(
            even_stack, partial(self.train, tuning), wrap=partial(self.shard, tuning)
        )
