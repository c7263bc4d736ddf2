"""Faults on meshes, in subgroups and beside tensor parallelism."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from launcher import reproduction
from pieces import (
    Routed,
    data,
    layers,
)
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch_fsdp2_faults.common import FULL, shard, whole


@reproduction()
def group_made_again() -> str:
    for _ in range(2):
        group = dist.new_group()
        whole(shard(layers(), mesh=DeviceMesh.from_group(group, "cpu")))
        dist.destroy_process_group(group)
    return "both rounds worked"


@reproduction(world_size=1)
def divide_factor_is_applied_twice() -> str:
    model = shard(nn.Linear(4, 4))
    model.set_gradient_divide_factor(4.0)
    model.set_force_sum_reduction_for_comms(True)
    model(data(1, 4)).sum().backward()
    return f"the bias's gradient is {float(model.bias.grad.full_tensor()[0])}, and should be 0.25"


def over_tensor_parallel(model: nn.Module, style: Any, **options: Any) -> Any:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    return shard(parallelize_module(model, mesh["tensor"], style), mesh=mesh["data"], **options)


@reproduction(world_size=4)
def tensor_parallel_sum_is_narrow() -> str:
    norm, policy = nn.LayerNorm(4), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    over_tensor_parallel(norm, SequenceParallel(sequence_dim=0, use_local_output=True), mp_policy=policy)
    (norm(data()).sum() * (1 if dist.get_rank() % 2 else 256) / 2).backward()
    return f"the bias's gradient is {float(norm.bias.grad.full_tensor()[0])}, and should be 257"


@reproduction(world_size=4)
def full_state_under_tensor_parallel() -> object:
    model = nn.Linear(4, 6)
    state = copy.deepcopy(model.state_dict())
    return dcp.set_model_state_dict(over_tensor_parallel(model, ColwiseParallel()), state, options=FULL)


@reproduction(world_size=4)
def process_groups_for_each_unit() -> str:
    before = dist.get_pg_count()
    shard(layers(10), reshard_after_forward=2)
    return f"11 units made {dist.get_pg_count() - before} process groups"


@reproduction(world_size=8)
def smaller_reshard_on_a_submesh() -> str:
    mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("data", "other"))
    shard(layers(), mesh=mesh["data"], reshard_after_forward=2)(data()).sum().backward()
    return "trained"


@reproduction(world_size=4)
def annotations_are_taken_in_another_order() -> str:
    import spmd_types as spmd
    from torch.distributed.fsdp import DataParallelMeshDims

    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tensor", "data")), nn.Linear(4, 4)
    for parameter in model.parameters():
        spmd.assert_type(parameter, {mesh.get_group("data"): spmd.R, mesh.get_group("tensor"): spmd.I})
    shard(model, mesh=mesh, dp_mesh_dims=DataParallelMeshDims(shard="data"))(data(1, 4)).sum().backward()
    return f"the bias's gradient is {float(model.bias.grad.full_tensor()[0])}, and should be 1.0"


@reproduction(world_size=4)
def columns_resharded_to_fewer_ranks() -> str:
    """Only a weight whose rows the smaller group does not divide."""
    model = nn.Sequential(nn.Linear(8, 7, bias=False))
    shard(model, reshard_after_forward=2, shard_placement_fn=lambda _: Shard(1))(data(2, 8)).sum().backward()
    return "trained"


def recomputed_list(**options: Any) -> Any:
    stem, first, second = layers()[0], nn.Linear(4, 6), nn.Linear(6, 4)
    model = shard(nn.Sequential(stem, first, second), units=[[first, second]], **options)
    model.forward = lambda x: checkpoint(
        second, checkpoint(first, stem(x), use_reentrant=True), use_reentrant=True
    )
    return model


@reproduction()
def list_is_recomputed() -> str:
    recomputed_list()(data()).sum().backward()
    return "trained"


@reproduction(world_size=4)
def list_is_recomputed_before_a_deferred_all_reduce() -> str:
    model = recomputed_list(mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    for is_last in (False, True):
        model.set_requires_all_reduce(is_last)
        model(data()).sum().backward()
    return "trained"


@reproduction(accelerator=True)
def divide_factor_in_bfloat16() -> str:
    model = shard(layers(1), units=[], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.set_gradient_divide_factor(4.0)
    model(data(1, 4)).sum().backward()
    return f"the bias's gradient is {float(model[0].bias.grad.full_tensor()[0])}, and should be 0.5"


@reproduction(world_size=4)
def unused_prefetch_after_a_smaller_reshard() -> None:
    model = layers()
    model[0].requires_grad_(False)
    shard(model, reshard_after_forward=2)
    model[1].set_modules_to_backward_prefetch([model[0]])
    model.set_is_last_backward(False)
    for _ in range(2):
        model(data()).sum().backward()


@reproduction(world_size=1, accelerator=True)
def divide_factor_takes_a_buffer() -> str:
    model, peaks = shard(layers(1, 128)), []
    for factor in (None, 4.0):
        if factor:
            model[0].set_gradient_divide_factor(factor)
        model.zero_grad()
        torch.accelerator.reset_peak_memory_stats()
        model(data(1, 128)).sum().backward()
        peaks.append(torch.accelerator.max_memory_allocated())
    return f"peak bytes without and with a factor: {peaks}"


@reproduction(world_size=4)
def deferred_all_reduce_of_other_parameters() -> None:
    model = Routed(*layers())
    shard(model, units=(), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))
    for last, route in ((False, (0,)), (True, (0, 1))):
        model.set_requires_all_reduce(last)  # type: ignore[operator]
        model(data(), route).sum().backward()
