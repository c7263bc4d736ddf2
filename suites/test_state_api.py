"""What `fully_shard` does to a module, through the implementation's own API."""

import copy
from collections.abc import Callable
from typing import Any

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
