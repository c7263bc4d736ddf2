"""Faults in saving, loading and initialising."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from launcher import reproduction
from pieces import (
    data,
    device,
    layers,
    step,
)
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import CPUOffloadPolicy
from torch_fsdp2_faults.common import FULL, sgd, shard, whole

ON_FIRST_RANK = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)


@reproduction()
def failed_load_is_half_applied() -> str:
    model = layers()
    model.register_buffer("count", torch.zeros(()))
    saved = copy.deepcopy(model.state_dict())
    shard(model, reshard_after_forward=False).count += 1
    model(data())
    try:
        dcp.set_model_state_dict(model, saved, options=FULL)
    except RuntimeError:
        return f"the load raised, and yet took the buffer from 1 to {float(model.count)}"
    return "the load succeeded"


@reproduction()
def reading_optimizer_state_takes_a_step() -> str:
    model = shard(layers())
    optimizer = torch.optim.AdamW(model.parameters())
    dcp.get_optimizer_state_dict(model, optimizer)
    return f"step counts before any step: {[float(state['step']) for state in optimizer.state.values()]}"


@reproduction()
def missing_key_is_accepted() -> str:
    state = layers().state_dict()
    del state["1.weight"]
    return f"strict load returned {dcp.set_model_state_dict(shard(layers()), state, options=FULL)}"


@reproduction()
def random_shards_repeat_on_cpu() -> str:
    model = shard(layers())
    model[0].reset_parameters()
    return f"both ranks drew the same rows: {torch.equal(*whole(model)['0.weight'].chunk(2))}"


@reproduction(accelerator=True)
def full_state_with_offload_and_buffers() -> object:
    model = nn.Sequential(*layers(), nn.BatchNorm1d(4, device=device()))
    state = copy.deepcopy(model.state_dict())
    return dcp.set_model_state_dict(shard(model, offload_policy=CPUOffloadPolicy()), state, options=FULL)


@reproduction()
def full_state_of_a_stateless_optimizer() -> None:
    model = shard(layers())
    step(model, optimizer := sgd(model))
    state = dcp.get_optimizer_state_dict(model, optimizer, options=FULL)
    dcp.set_optimizer_state_dict(model, optimizer, state, options=FULL)


@reproduction(accelerator=True)
def offloaded_shards_start_equal() -> str:
    with torch.device("meta"):
        model = nn.Linear(8, 8)
    shard(model, offload_policy=CPUOffloadPolicy()).to_empty(device="cpu")
    torch.manual_seed(0)
    model.reset_parameters()
    shards: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shards, model.weight.to_local().tolist())
    return f"the first two ranks hold the same values: {shards[0] == shards[1]}"


@reproduction()
def state_dict_with_a_gradient_dtype() -> object:
    model = shard(layers())
    model[0].weight.grad_dtype = torch.float64
    return dcp.get_state_dict(model, sgd(model))


@reproduction()
def optimizer_state_after_a_forward() -> object:
    model = shard(layers(), reshard_after_forward=False)
    step(model, optimizer := torch.optim.Adam(model.parameters()))
    model(data())
    return dcp.get_optimizer_state_dict(model, optimizer)


@reproduction()
def broadcast_in_one_call() -> None:
    model = shard(layers())
    step(model, optimizer := torch.optim.Adam(model.parameters()))
    weights, state = dcp.get_state_dict(model, optimizer, options=ON_FIRST_RANK)
    options = dcp.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    dcp.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)


@reproduction()
def unknown_key_with_broadcast_and_offload() -> None:
    model = shard(layers())
    state = dcp.get_model_state_dict(model, options=ON_FIRST_RANK)
    options = dcp.StateDictOptions(True, cpu_offload=True, strict=False, broadcast_from_rank0=True)
    dcp.set_model_state_dict(model, state and state | {"old": torch.ones(1)}, options=options)


@reproduction()
def unsaved_parameter_starts_at_step_one() -> str:
    source, target = shard(layers().requires_grad_(False)), shard(layers())
    source[0].requires_grad_(True)
    step(source, saver := torch.optim.Adam(source.parameters()))
    state, loader = (
        dcp.get_optimizer_state_dict(source, saver, options=FULL),
        torch.optim.Adam(target.parameters()),
    )
    dcp.set_optimizer_state_dict(target, loader, state, options=dcp.StateDictOptions(True, strict=False))
    return f"steps of a parameter that was never trained: {loader.state[target[2].bias].get('step')}"


@reproduction()
def load_changes_the_given_state() -> str:
    state = layers().state_dict()
    dcp.set_model_state_dict(torch.compile(shard(layers()), backend="eager"), state, options=FULL)
    name, entry = next(iter(state.items()))
    return f"the caller's Tensor '0.weight' has become the {type(entry).__name__} {name!r}"


@reproduction()
def empty_group_before_another() -> str:
    model = shard(layers())
    step(model, optimizer := torch.optim.Adam([{"params": []}, {"params": list(model.parameters())}]))
    dcp.set_optimizer_state_dict(model, optimizer, dcp.get_optimizer_state_dict(model, optimizer))
    return f"the groups' numbers of keys: {[len(group) for group in optimizer.param_groups]}"


@reproduction()
def empty_group_in_a_flat_state() -> None:
    model, flat = shard(layers()), dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    step(model, optimizer := torch.optim.Adam([{"params": list(model.parameters())}, {"params": []}]))
    dcp.set_optimizer_state_dict(
        model, optimizer, dcp.get_optimizer_state_dict(model, optimizer, options=flat)
    )


@reproduction()
def full_state_of_a_module_with_two_names() -> object:
    model = nn.ModuleDict({"layers": (plain := layers()), "alias": plain[0]})
    saved = copy.deepcopy(model.state_dict())
    shard(plain, units=())
    return dcp.set_model_state_dict(model, saved, options=FULL)


@reproduction()
def numbered_optimizer_state_is_lost() -> str:
    model = shard(layers())
    step(model, optimizer := sgd(model))
    for parameter in model.parameters():
        optimizer.state[parameter]["blocks"] = {0: torch.ones_like(parameter)}
    saved = dcp.get_optimizer_state_dict(model, optimizer, options=FULL)
    dcp.set_optimizer_state_dict(model, optimizer, saved, options=FULL)
    return f"the key 0 has become {list(optimizer.state[parameter]['blocks'])}"


@reproduction()
def template_is_empty_while_gradients_exist() -> str:
    model = shard(layers())
    model(data()).sum().backward()
    return f"the state: {dcp.get_optimizer_state_dict(model, torch.optim.AdamW(model.parameters()))['state']}"
