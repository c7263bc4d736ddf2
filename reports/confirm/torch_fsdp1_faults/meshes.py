"""Faults on meshes, in subgroups and beside tensor parallelism."""

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launcher import reproduction
from pieces import (
    data,
    layers,
    step,
)
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch_fsdp1_faults.common import wrap


@reproduction(world_size=4)
def sharded_optimizer_state_over_tensor_parallelism() -> str:
    _, model = split_two_ways(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    optimizer.step()
    before = [state["momentum_buffer"].clone() for state in optimizer.state.values()]
    dcp.save(state := get_optimizer_state_dict(model, optimizer), checkpoint_id="saved")
    dcp.load(state, checkpoint_id="saved")
    set_optimizer_state_dict(model, optimizer, state)
    after = [state["momentum_buffer"] for state in optimizer.state.values()]
    return f"momentum survived: {all(map(torch.equal, before, after))}"


@reproduction(world_size=4)
def optimizer_state_in_a_subgroup() -> object:
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][dist.get_rank() // 2]
    model = wrap(layers(), process_group=group)
    step(model, optimizer := torch.optim.AdamW(model.parameters()))
    return list(FSDP.optim_state_dict(model, optimizer, group=group))


@reproduction()
def replicas_with_one_shard_each() -> str:
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model = wrap(layers(), device_mesh=mesh, sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD)
    (model(data()).sum() * (dist.get_rank() + 1)).backward()
    return f"a gradient that the ranks should agree on: {next(model.parameters()).grad.flatten()[0]}"


def split_two_ways(shards: int) -> tuple[Any, Any]:
    mesh = init_device_mesh("cpu", (shards, 2), mesh_dim_names=("shard", "tensor"))
    plain = layers(2)
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = wrap(parallelize_module(layers(2), mesh["tensor"], plan), nested=False, device_mesh=mesh["shard"])
    for each in (plain, model):
        each(data()).sum().backward()
    return plain, model


@reproduction(world_size=4)
def clipping_over_tensor_parallelism() -> str:
    plain, model = split_two_ways(2)
    wanted = nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    return f"norm {model.clip_grad_norm_(1.0)}, where plain PyTorch has {wanted}"


@reproduction()
def tensor_parallelism_with_one_shard() -> object:
    _, model = split_two_ways(1)
    model.state_dict()
    return model(data())


@reproduction(world_size=4)
def tensor_parallel_sum_is_narrow() -> str:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor"))
    model = parallelize_module(nn.LayerNorm(4), mesh["tensor"], SequenceParallel(sequence_dim=0))
    wide = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
    model = wrap(model, nested=False, device_mesh=mesh["shard"], mixed_precision=wide)
    (model(data(1, 4)).to_local().sum() * (256, 1)[mesh["tensor"].get_local_rank()]).backward()
    with FSDP.summon_full_params(model, with_grads=True):
        return f"256 + 1 = {model.bias.grad.to_local()[0]}"


@reproduction(world_size=4, accelerator=True)
def broadcast_misses_the_replicas_buffers() -> str:
    mesh, model = init_device_mesh("sim", (2, 2), mesh_dim_names=("replicate", "shard")), layers(1)
    model.register_buffer("origin", torch.tensor(dist.get_rank()))
    hybrid = fsdp.ShardingStrategy.HYBRID_SHARD
    model = wrap(model, device_mesh=mesh, sharding_strategy=hybrid, sync_module_states=True)
    return f"the buffer is that of rank {int(model.origin)}"
