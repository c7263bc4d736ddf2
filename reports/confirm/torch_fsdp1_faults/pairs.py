"""Faults that take two features at once."""

import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from launcher import reproduction
from pieces import Routed, data, device, layers, step
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.utils.checkpoint import checkpoint
from torch_fsdp1_faults.common import wrap
from torch_fsdp1_faults.meshes import split_two_ways

FULL = dcp.StateDictOptions(full_state_dict=True)
OFFLOAD = CPUOffload(offload_params=True)


def stepped(model: Any) -> Any:
    step(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))
    return optimizer


def load_from_the_first_rank(model: Any) -> None:
    state = dcp.get_model_state_dict(
        model, options=dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
    )
    options = dcp.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    dcp.set_model_state_dict(model, state, options=options)


@reproduction()
def flattened_optimizer_state() -> str:
    optimizer = stepped(model := wrap(layers()))
    before = [state["momentum_buffer"].clone() for state in optimizer.state.values()]
    options = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    state = dcp.get_optimizer_state_dict(model, optimizer, options=options)
    dcp.set_optimizer_state_dict(model, optimizer, state, options=options)
    after = [state["momentum_buffer"] for state in optimizer.state.values()]
    return f"momentum survived: {len(before) == len(after) and all(map(torch.equal, before, after))}"


@reproduction()
def recomputation_skips_the_input_cast() -> None:
    unit = wrap(
        layers(1), nested=False, mixed_precision=MixedPrecision(torch.float32, cast_forward_inputs=True)
    )

    class Outer(nn.Sequential):
        def forward(self, x: Tensor) -> Tensor:
            return checkpoint(self[1], self[0](x), use_reentrant=False)

    model = wrap(Outer(layers(1), unit), nested=False, mixed_precision=MixedPrecision(torch.bfloat16))
    model(data()).sum().backward()


@reproduction(world_size=4)
def no_sync_over_tensor_parallelism() -> None:
    _, model = split_two_ways(2)
    model.zero_grad()
    with model.no_sync():
        model(data()).sum().backward()
    model(data()).sum().backward()


@reproduction(world_size=4)
def plain_state_over_tensor_parallelism() -> object:
    plain, model = split_two_ways(2)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT):
        return model.load_state_dict(plain.state_dict())


@reproduction(world_size=4)
def flat_optimizer_state_in_a_subgroup() -> object:
    os.environ["FLAT"] = "1"
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][dist.get_rank() // 2]
    optimizer = stepped(model := wrap(layers(), process_group=group))
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        return list(FSDP.optim_state_dict(model, optimizer, group=group))


@reproduction()
def flat_state_inside_a_checkpoint_wrapper() -> None:
    os.environ["FLAT"] = "1"
    optimizer = stepped(model := wrap(nn.Sequential(checkpoint_wrapper(layers())), nested=False))
    dcp.set_optimizer_state_dict(model, optimizer, dcp.get_optimizer_state_dict(model, optimizer))


@reproduction(accelerator=True)
def broadcast_drops_a_flat_tie() -> None:
    os.environ["FLAT"] = "1"
    model = layers()
    model[2].weight = model[0].weight
    load_from_the_first_rank(wrap(model, nested=False))


@reproduction()
def frozen_parameters_state_is_dropped() -> str:
    optimizer = stepped(model := wrap(layers()))
    model.module[0].requires_grad_(False)
    before = len(optimizer.state)
    state = dcp.get_optimizer_state_dict(model, optimizer, options=FULL)
    dcp.set_optimizer_state_dict(model, optimizer, state, options=FULL)
    return f"parameters with a state: {before} saved, {len(optimizer.state)} loaded"


@reproduction()
def unfreezing_after_a_forward_without_backward() -> None:
    model = layers()
    model[1].requires_grad_(False)
    model = wrap(model)
    model(data())
    model.module[1].requires_grad_(True)
    stepped(model)


@reproduction(accelerator=True)
def offloaded_graph_is_retained() -> None:
    model = wrap(layers(), cpu_offload=OFFLOAD, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)
    loss = model(data()).sum()
    loss.backward(retain_graph=True)
    loss.backward()


@reproduction(accelerator=True)
def offloaded_unit_used_only_without_sync() -> None:
    model = wrap(Routed(*layers()), cpu_offload=OFFLOAD)
    with model.no_sync():
        model(data()).sum().backward()
    step(model, torch.optim.SGD(model.parameters(), lr=0.1), (0, 2))


@reproduction()
def infinity_norm_beside_frozen_parameters() -> str:
    norms = []
    for is_sharded in (False, True):
        model = layers().requires_grad_(False)
        model[0].bias.requires_grad_(True)
        model = wrap(model) if is_sharded else model
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        clip = model.clip_grad_norm_ if is_sharded else partial(nn.utils.clip_grad_norm_, [model[0].bias])
        for _ in range(2):
            model(data()).square().sum().backward()
            norms.append(round(float(clip(0.01, torch.inf)), 5))
            optimizer.step()
            optimizer.zero_grad()
    return f"norms {norms[2:]}; plain PyTorch: {norms[:2]}"


@reproduction(accelerator=True)
def broadcast_after_a_forward_without_backward() -> None:
    stepped(model := wrap(nn.Sequential(layers(), nn.LayerNorm(4).to(device()))))
    model(data())
    load_from_the_first_rank(model)
    stepped(model)


@reproduction()
def recomputation_begins_earlier_on_one_rank() -> None:
    class Block(nn.Sequential):
        def both(self, x: Tensor) -> Tensor:
            x = self[0](x)
            return self[1](x) if dist.get_rank() else x

        def forward(self, x: Tensor) -> Tensor:
            return checkpoint(self.both, self[2](x), use_reentrant=False)

    first, *others = layers()
    stepped(wrap(Block(wrap(first, nested=False), *others), nested=False))


@reproduction(world_size=4)
def broadcast_state_over_tensor_parallelism() -> object:
    _, model = split_two_ways(2)
    saving = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
    loading = dcp.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    return dcp.set_model_state_dict(model, dcp.get_model_state_dict(model, options=saving), options=loading)
