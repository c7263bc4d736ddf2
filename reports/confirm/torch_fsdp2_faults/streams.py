"""Races between streams, and faults of offloading and memory."""

import torch
from launcher import reproduction
from pieces import (
    Recomputed,
    Viewing,
    data,
    evaluate_and_step,
    layers,
    races_in,
)
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch_fsdp2_faults.common import sgd, shard


@reproduction(accelerator=True)
def offload_step_races_with_an_evaluation() -> str:
    model, x = shard(layers(), offload_policy=CPUOffloadPolicy()), data()
    optimizer = sgd(model)
    return races_in(lambda: evaluate_and_step(model, optimizer, x))


@reproduction(accelerator=True)
def scaler_races_with_offloaded_gradients() -> str:
    model = shard(layers(), offload_policy=CPUOffloadPolicy())
    scaler, optimizer = torch.amp.GradScaler("sim"), sgd(model)
    scaler.scale(model(data()).sum()).backward()
    return races_in(lambda: scaler.step(optimizer))


@reproduction(accelerator=True)
def replaced_parameter_races_with_its_gather() -> str:
    model, x = shard(layers(width=5)), data(2, 5)
    model[0].weight = nn.Parameter(model[0].weight.detach().clone())
    model.set_post_optim_event(torch.accelerator.current_stream().record_event())
    return races_in(lambda: model(x))


@reproduction(accelerator=True)
def unused_prefetch_is_freed_in_flight() -> str:
    model, x = shard(layers()), data()

    def two_forwards_then_two_backwards() -> None:
        for loss in [model(x).sum(), model(x).sum()][::-1]:
            loss.backward()

    return races_in(two_forwards_then_two_backwards)


@reproduction(accelerator=True)
def reduce_hook_output_is_freed_in_flight() -> str:
    model, x = shard(layers(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)), data()
    for layer in model:
        layer.set_all_reduce_hook(lambda mean: None)
    return races_in(lambda: model(x).sum().backward())


@reproduction(world_size=4, accelerator=True)
def hybrid_keeps_every_reduced_buffer() -> str:
    mesh = init_device_mesh("sim", (2, 2), mesh_dim_names=("replicate", "shard"))
    beyond = []
    for depth in (4, 16):
        model = shard(
            layers(depth, 128), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
        )
        loss = model(data(1, 128)).sum()
        torch.accelerator.reset_peak_memory_stats()
        loss.backward()
        beyond.append(torch.accelerator.max_memory_allocated() - torch.accelerator.memory_allocated())
    return f"backward's peak above what it leaves, for 4 and 16 layers: {beyond} bytes"


@reproduction(accelerator=True)
def hook_reads_an_offloaded_gradient_in_flight() -> str:
    model, seen = shard(layers(), offload_policy=CPUOffloadPolicy()), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    return races_in(lambda: model(data()).sum().backward())


def two_steps(model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor) -> None:
    for _ in range(2):
        model(x).sum().backward()
        optimizer.step()


@reproduction(accelerator=True)
def recomputed_view_races_with_the_step() -> str:
    class Changing(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            for part in self:
                x = part(x).mul_(0.5).view(x.shape)
            return x

    model, x = Changing(*(composable_checkpoint(Viewing(each, nn.Softplus())) for each in layers())), data()
    optimizer = sgd(shard(model))
    return races_in(lambda: two_steps(model, optimizer, x))


@reproduction(accelerator=True)
def recomputed_list_races_with_the_step() -> str:
    model, x = Recomputed(*layers(4)), data()
    optimizer = sgd(shard(model, units=[[model[1], model[2]], model[3]]))
    return races_in(lambda: two_steps(model, optimizer, x))
