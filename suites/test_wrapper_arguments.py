"""The arguments and calls that FSDP1 refuses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_conformance import FSDPTest, conforms, grid
from fsdp_conformance.models import Block


def inner_unit(test: Any) -> Any:
    root = test.fsdp(nn.Sequential(test.fsdp(Block())))
    root(torch.ones(11, device=test.device)).sum().backward()
    return root.module[0]


def hook_twice(test: Any) -> None:
    model = test.fsdp(Block())
    for _ in range(2):
        model.register_comm_hook(None, print)


def summon_twice(test: Any) -> None:
    model = test.fsdp(Block())
    with model.summon_full_params(model), model.summon_full_params(model):
        pass


def summon_in_forward(test: Any) -> None:
    model = test.fsdp(Block())
    model.module.register_forward_pre_hook(lambda *_: model.summon_full_params(model).__enter__())
    model(torch.ones(11, device=test.device))


def enable_wrap_twice(test: Any) -> None:
    enable = partial(test.api.enable_wrap, wrapper_cls=test.api.FullyShardedDataParallel)
    with enable(), enable():
        pass


def unscale_after(first: str, test: Any) -> None:
    model, scaler = test.fsdp(Block()), test.api.ShardedGradScaler(test.device.type)
    optimizer = torch.optim.SGD(model.parameters())
    scaler.scale(model(torch.ones(11, device=test.device)).sum()).backward()
    getattr(scaler, first)(optimizer)
    scaler.unscale_(optimizer)


def two_state_types(test: Any) -> None:
    model = test.fsdp(nn.Sequential(test.fsdp(Block())))
    model.set_state_dict_type(model.module[0], test.api.StateDictType.SHARDED_STATE_DICT)
    model.get_state_dict_type(model)


#: name -> the exception, and what deserves it
MISUSES: dict[str, tuple[type[Exception], Callable[[Any], object]]] = {
    "no_sync_inside": (RuntimeError, lambda test: inner_unit(test).no_sync().__enter__()),
    "clip_inside": (RuntimeError, lambda test: inner_unit(test).clip_grad_norm_(1.0)),
    "hook_inside": (AssertionError, lambda test: inner_unit(test).register_comm_hook(None, print)),
    "hook_twice": (AssertionError, hook_twice),
    "hook_not_callable": (ValueError, lambda test: test.fsdp(Block()).register_comm_hook(None, 1)),
    "both_kinds_of_ignoring": (
        ValueError,
        lambda test: test.fsdp(Block(), ignored_modules=[], ignored_states=[]),
    ),
    "mixed_ignored_states": (
        ValueError,
        lambda test: test.fsdp(b := Block(), ignored_states=[b.up, b.down.bias]),
    ),
    "ignoring_a_wrapper": (ValueError, lambda test: test.fsdp(Block(), ignored_modules=[test.fsdp(Block())])),
    "policy_returns_text": (
        ValueError,
        lambda test: test.fsdp(Block(), auto_wrap_policy=test.api.CustomPolicy(str)),
    ),
    "ignoring_a_parameter_as_a_module": (
        ValueError,
        lambda test: test.fsdp(block := Block(), ignored_modules=[block.up.bias]),
    ),
    "group_and_mesh": (
        ValueError,
        lambda test: test.fsdp(Block(), process_group=dist.group.WORLD, device_mesh=test.mesh(2)),
    ),
    "hybrid_on_a_flat_mesh": (ValueError, lambda test: test.hybrid(device_mesh=test.mesh(2))),
    "hybrid_on_one_group": (ValueError, lambda test: test.hybrid(process_group=dist.group.WORLD)),
    "summon_twice": (AssertionError, summon_twice),
    "summon_in_forward": (AssertionError, summon_in_forward),
    "enable_wrap_twice": (NotImplementedError, enable_wrap_twice),
    "unscale_twice": (RuntimeError, partial(unscale_after, "unscale_")),
    "unscale_after_the_step": (RuntimeError, partial(unscale_after, "step")),
    "two_state_types": (AssertionError, two_state_types),
    "optimizer_config_of_another_type": (
        RuntimeError,
        lambda test: (m := test.fsdp(Block())).set_state_dict_type(
            m, test.api.StateDictType.FULL_STATE_DICT, None, test.api.LocalOptimStateDictConfig()
        ),
    ),
    "config_of_another_type": (
        RuntimeError,
        lambda test: (m := test.fsdp(Block())).set_state_dict_type(
            m, test.api.StateDictType.FULL_STATE_DICT, test.api.LocalStateDictConfig()
        ),
    ),
}


class TestWrapperArguments(FSDPTest):
    def fsdp(self, module: nn.Module, **options: Any) -> Any:
        return self.api.FullyShardedDataParallel(module, device_id=self.device, **options)

    def mesh(self, *shape: int) -> Any:
        return init_device_mesh(self.device.type, shape, mesh_dim_names=tuple("ab"[: len(shape)]))

    def hybrid(self, **options: Any) -> Any:
        return self.fsdp(Block(), sharding_strategy=self.api.ShardingStrategy.HYBRID_SHARD, **options)

    @grid(misuse=MISUSES)
    @conforms("wrapper_arguments.refused")
    def test_refused(self, misuse: str) -> None:
        self.assertRaises(*MISUSES[misuse], self)
