"""Races between streams, and faults of offloading and memory."""

import gc
from typing import Any

import torch
from launcher import reproduction
from pieces import (
    data,
    evaluate_and_step,
    layers,
    races_in,
    step,
)
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch_fsdp1_faults.common import beside_plain, forward_then_step, wrap

OFFLOAD = fsdp.CPUOffload(offload_params=True)


@reproduction(accelerator=True)
def model_deleted_after_a_forward() -> str:
    torch.autograd.set_multithreading_enabled(False)  # its thread would keep the last graph a moment
    left = []
    for evaluate in (False, True):
        model = wrap(layers(width=128))
        model(data(1, 128)).sum().backward()
        model.zero_grad()
        if evaluate:
            with torch.no_grad():
                model(data(1, 128))
        del model
        gc.collect()
        left.append(torch.accelerator.memory_allocated())
    return f"bytes left after training: {left[0]}; after evaluation: {left[1]}"


@reproduction(accelerator=True)
def offload_overwrites_gradients() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        model(data()).sum().backward()
        step(model, optimizer)

    return beside_plain(loop, cpu_offload=OFFLOAD)


@reproduction(accelerator=True)
def offload_after_a_forward_without_backward() -> str:
    return beside_plain(forward_then_step, nested=False, cpu_offload=OFFLOAD)


@reproduction(accelerator=True)
def summoning_offloaded_gradients() -> None:
    model = wrap(layers(), cpu_offload=OFFLOAD)
    model(data()).sum().backward()
    with FSDP.summon_full_params(model, with_grads=True):
        pass


@reproduction(accelerator=True)
def offload_step_races_with_an_evaluation() -> str:
    model, x = wrap(layers(), cpu_offload=OFFLOAD), data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return races_in(lambda: evaluate_and_step(model, optimizer, x))


@reproduction(accelerator=True)
def frozen_parameter_races_with_accumulation() -> str:
    model, x = layers(), data()
    model[1].bias.requires_grad_(False)
    model = wrap(model)
    return races_in(lambda: [model(x).sum().backward() for _ in range(2)])


@reproduction(accelerator=True)
def unsharded_offload_is_freed_in_flight() -> str:
    def train() -> None:
        options = {"cpu_offload": OFFLOAD, "sharding_strategy": fsdp.ShardingStrategy.NO_SHARD}
        first, *middle, last = layers(5)
        model = wrap(
            nn.Sequential(first, *(wrap(each, False, **options) for each in middle), last), False, **options
        )
        step(model, torch.optim.SGD(model.parameters(), lr=0.1))

    return races_in(train)


@reproduction(accelerator=True)
def unsharded_offload_loses_a_load() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        model.load_state_dict({name: value + 1 for name, value in layers().state_dict().items()})
        step(model, optimizer)

    found = {
        kind.name: beside_plain(loop, cpu_offload=OFFLOAD, sharding_strategy=kind)
        for kind in (fsdp.ShardingStrategy.FULL_SHARD, fsdp.ShardingStrategy.NO_SHARD)
    }
    return str(found)


@reproduction(accelerator=True)
def scaler_races_with_offloaded_gradients() -> str:
    model, scaler = wrap(layers(), cpu_offload=OFFLOAD), ShardedGradScaler("sim")
    scaler.scale(model(data()).sum()).backward()
    return races_in(lambda: scaler.step(torch.optim.SGD(model.parameters(), lr=0.1)))


@reproduction(accelerator=True)
def offloaded_copy_is_reused_without_sharding() -> str:
    strategy = fsdp.ShardingStrategy.NO_SHARD
    model = wrap(layers(), sharding_strategy=strategy, cpu_offload=OFFLOAD, forward_prefetch=True)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), data()

    def train() -> None:
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()

    return races_in(train)
