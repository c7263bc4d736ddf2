"""Faults that the habits of real training loops bring out."""

import os
from typing import Any

import torch
from launcher import reproduction
from pieces import Routed, data, layers, races_in, step
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch_fsdp1_faults.common import beside_plain, wrap
from torch_fsdp1_faults.meshes import split_two_ways

FULL = dcp.StateDictOptions(full_state_dict=True)


@reproduction(accelerator=True)
def zeroing_after_the_forward_races() -> str:
    model, x = wrap(layers()), data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train() -> None:
        for _ in range(2):
            loss = model(x).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return races_in(train)


@reproduction()
def zeroing_after_the_forward_without_resharding() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        for _ in range(2):
            loss = model(data()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return beside_plain(loop, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)


@reproduction(accelerator=True)
def offloaded_unit_is_skipped() -> str:
    os.environ["FLAT"] = "1"

    def loop(model: Any, optimizer: Any) -> None:
        for route in ((0, 1, 2), (0, 2)):
            step(model, optimizer, route)

    return beside_plain(loop, Routed(*layers()), cpu_offload=CPUOffload(offload_params=True))


@reproduction()
def freezing_after_a_forward_without_backward() -> None:
    model = wrap(layers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(data())
    model.module[1].requires_grad_(False)
    step(model, optimizer)


@reproduction()
def unsharded_weights_cannot_be_frozen() -> None:
    model = wrap(layers(), sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)
    model(data())
    model.requires_grad_(False)


@reproduction(world_size=4)
def full_state_over_tensor_parallelism() -> object:
    _, model = split_two_ways(2)
    return dcp.set_model_state_dict(model, dcp.get_model_state_dict(model, options=FULL), options=FULL)


@reproduction()
def state_from_before_unfreezing() -> None:
    model = layers()
    model[0].requires_grad_(False)
    model = wrap(model)
    step(model, optimizer := torch.optim.Adam(model.parameters()))
    model.requires_grad_(True)
    state = dcp.get_optimizer_state_dict(model, optimizer, options=FULL)
    dcp.set_optimizer_state_dict(model, optimizer, state, options=FULL)


@reproduction(world_size=4)
def tensor_parallelism_unfreezes() -> str:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor"))
    split = parallelize_module(layers(1).requires_grad_(False), mesh["tensor"], {"0": ColwiseParallel()})
    before = split[0].weight.requires_grad
    wrap(split, nested=False, device_mesh=mesh["shard"])
    return f"requires_grad: {before} before wrapping, {split[0].weight.requires_grad} after"


@reproduction()
def flat_tie_across_units() -> str:
    model = layers()
    model[2].weight = model[0].weight
    model = FSDP(model, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}), device_id=torch.device("cpu"))
    step(model, torch.optim.SGD(model.parameters(), lr=0.1))
    state = model.state_dict()
    return f"still tied after a step: {torch.equal(state['0.weight'], state['2.weight'])}"


@reproduction(accelerator=True)
def prefetched_unit_outlives_the_step() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        step(model, optimizer)
        model(data()).sum().backward()
        with torch.no_grad():
            model(data(), (0,))
        optimizer.step()
        step(model, optimizer)

    return beside_plain(loop, Routed(*layers()), forward_prefetch=True)


@reproduction(accelerator=True)
def prefetched_unit_loses_its_gradient() -> str:
    model = wrap(Routed(*layers()), forward_prefetch=True, sharding_strategy=ShardingStrategy.NO_SHARD)
    trained = dict(model.named_parameters())
    step(model, torch.optim.SGD(trained.values()))
    with torch.no_grad():
        model(data(), (0,))
    model(data()).sum().backward()
    lost = [name for name, p in trained.items() if p.grad is None or not p.grad.any()]
    return f"without a gradient: {lost}"


@reproduction(accelerator=True)
def recomputed_unit_has_no_parameters() -> str:
    counts = []

    class Counting(nn.Linear):
        def branch(self, x: torch.Tensor) -> torch.Tensor:
            counts.append(len(list(self.parameters())))
            return super().forward(x).tanh()

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return checkpoint(self.branch, x, use_reentrant=False)

    wrap(nn.Sequential(nn.Linear(4, 4), Counting(4, 4)))(data()).sum().backward()
    return f"parameters() has {counts[0]} in forward, and {counts[1]} when it is recomputed"
