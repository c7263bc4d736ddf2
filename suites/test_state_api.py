"""What `fully_shard` does to a module, through the implementation's own API."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_conformance import FSDPTestMultiThread, conforms, grid
from fsdp_conformance.models import MLP, Block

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
    def test_ignored_params(self) -> None:
        block = Block().to(self.device)
        bias = block.down.bias
        self.api.fully_shard(block, mesh=self.mesh, ignored_params={bias})
        block(torch.ones(1, 11, device=self.device)).sum().mul(self.rank + 1).backward()
        self.assertIs(block.down.bias, bias)
        found = {} if bias.grad is None else {"bias": bias.grad}
        self.compare.identical("own gradient", found, {"bias": torch.full((11,), self.rank + 1.0)})
