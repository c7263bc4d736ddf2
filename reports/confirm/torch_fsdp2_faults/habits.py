"""Faults that the habits of real models and trainers bring out."""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from launcher import reproduction
from pieces import RecomputedTwice, Routed, Storing, data, device, layers, races_in, step
from torch import nn
from torch.distributed.checkpoint import load, save
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint
from torch_fsdp2_faults.common import FULL, sgd, shard


class RecomputedWhole(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(super().forward, x, use_reentrant=False)


class Noting(nn.Linear):
    def forward(self, x: torch.Tensor, notes: dict[str, bool]) -> torch.Tensor:  # type: ignore[override]
        notes["written"] = True
        return super().forward(x)


@reproduction()
def dict_argument_is_copied() -> str:
    notes: dict[str, bool] = {}
    shard(Noting(4, 4), mp_policy=MixedPrecisionPolicy(torch.bfloat16))(data(), notes)
    return f"the caller's dict after the unit has written to it: {notes}"


@reproduction()
def input_is_changed_in_place() -> None:
    first, second = layers(2)
    shard(nn.Sequential(first, nn.Sequential(nn.ReLU(inplace=True), second)))(data())


@reproduction()
def dict_argument_is_copied_for_backward() -> str:
    notes: dict[str, bool] = {}
    shard(Noting(4, 4))(data().requires_grad_(), notes)
    return f"the caller's dict is {notes}"


@reproduction()
def recomputation_skips_the_cast() -> str:
    model = RecomputedWhole(*layers())
    for layer, dtype in zip(model, (torch.bfloat16, torch.float32, torch.bfloat16), strict=True):
        shard(layer, mp_policy=MixedPrecisionPolicy(dtype))
    shard(model, units=())(data()).sum().backward()
    return "trained"


@reproduction()
def idle_unit_without_sync() -> None:
    model = shard(Routed(*layers()), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.set_requires_gradient_sync(False)
    model(data(), (0, 2)).sum().backward()


def trained() -> tuple[Any, torch.optim.Optimizer]:
    model = shard(layers())
    step(model, optimizer := torch.optim.Adam(model.parameters()))
    return model, optimizer


def reload_scheduled(**options: bool) -> str:
    model, optimizer = trained()
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    state = dcp.get_optimizer_state_dict(model, optimizer, options=FULL)
    state = {} if options and dist.get_rank() else state
    new, loading = torch.optim.Adam(model.parameters()), dcp.StateDictOptions(full_state_dict=True, **options)
    dcp.set_optimizer_state_dict(model, new, state, options=loading)
    return f"initial_lr is {new.param_groups[0].get('initial_lr')}"


@reproduction()
def full_state_with_a_schedulers_key() -> str:
    return reload_scheduled()


@reproduction()
def broadcast_loses_a_schedulers_key() -> str:
    return reload_scheduled(broadcast_from_rank0=True)


@reproduction()
def frozen_parameters_state_is_dropped() -> str:
    model, optimizer = trained()
    model[0].requires_grad_(False)
    new = torch.optim.Adam(model.parameters())
    dcp.set_optimizer_state_dict(model, new, dcp.get_optimizer_state_dict(model, optimizer))
    return f"parameters with a state: {len(optimizer.state)} saved, {len(new.state)} loaded"


def reload_from_before_unfreezing(options: dcp.StateDictOptions) -> None:
    model = shard(layers())
    model[0].requires_grad_(False)
    optimizer = sgd(model)
    optimizer.param_groups[0]["momentum"] = 0.5
    step(model, optimizer)
    model[0].requires_grad_(True)
    state = dcp.get_optimizer_state_dict(model, optimizer, options=options)
    step(model, optimizer)
    dcp.set_optimizer_state_dict(model, optimizer, state, options=options)
    step(model, optimizer)


@reproduction()
def state_from_before_unfreezing() -> None:
    reload_from_before_unfreezing(FULL)


@reproduction()
def flat_state_from_before_unfreezing() -> None:
    reload_from_before_unfreezing(dcp.StateDictOptions(flatten_optimizer_state_dict=True))


@reproduction(accelerator=True)
def idle_prefetch_races_with_an_edit() -> str:
    model, x = shard(Routed(*layers())), data()
    model[1].set_modules_to_forward_prefetch([model[2]])

    def evaluate_and_edit() -> None:
        model(x, (0, 1))
        model[2].weight.data.mul_(0.5)

    return races_in(evaluate_and_edit)


@reproduction()
def idle_prefetch_goes_stale() -> str:
    model = shard(Routed(*layers()))
    model[1].set_modules_to_forward_prefetch([model[2]])
    with torch.no_grad():
        model(data(), (0, 1))
        for parameter in model[2].parameters():
            parameter.zero_()
        return f"the largest output is {float(model(data()).abs().max()):.2g}, and should be 0"


@reproduction()
def unit_stays_unsharded_after_reentrant_checkpoints() -> object:
    model = shard(RecomputedTwice(*layers()))
    model(data()).sum().backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)


@reproduction(accelerator=True)
def offloaded_model_is_moved() -> str:
    model = shard(layers(), offload_policy=CPUOffloadPolicy())
    step(model, optimizer := sgd(model))
    model.cpu().to(device())
    step(model, optimizer)
    return "trained"


@reproduction()
def folder_from_before_unfreezing() -> None:
    model = shard(layers())
    model[1].requires_grad_(False)
    step(model, optimizer := torch.optim.Adam(model.parameters()))
    model[1].requires_grad_(True)
    save(dcp.get_optimizer_state_dict(model, optimizer), checkpoint_id="folder")
    step(model, optimizer)
    load(dcp.get_optimizer_state_dict(model, optimizer), checkpoint_id="folder")


@reproduction()
def gradient_penalty() -> str:
    model, x = shard(layers()), data().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return "trained"


@reproduction()
def loss_on_a_stored_tensor() -> None:
    model = shard(nn.Sequential(Storing(*layers())))
    model(data())
    model[0].stored.sum().backward()


@reproduction()
def float16_norm_overflows() -> str:
    def norm(model: nn.Module) -> float:
        (model(data().half()).float().sum() * 512).backward()
        total: Any = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return float(total.full_tensor() if hasattr(total, "full_tensor") else total)

    return f"the norm is {norm(shard(layers().half()))}, and in plain PyTorch {norm(layers().half())}"


@reproduction(accelerator=True)
def list_member_leaves_its_gather() -> str:
    model, held = layers(2, 128), []
    shard(model, units=[list(model)])
    for calls_again in (False, True):
        output = model(data(1, 128))
        (model[1](output) if calls_again else output).sum().backward()
        held.append(torch.accelerator.memory_allocated())
    return f"bytes after an ordinary backward, and after one with a further call of a member: {held}"


class Reentrant(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=True)
        return x


@reproduction()
def reentrant_recomputation_prefetches() -> str:
    model, counts = shard(Reentrant(*layers())), []
    for _ in range(2):
        with torch.profiler.profile() as profile:
            model(data().requires_grad_()).sum().backward()
        counts.append(sum(event.name == "c10d::_allgather_base_" for event in profile.events()))
        for layer, following in pairwise(model):
            layer.set_modules_to_forward_prefetch([following])
    return f"gathers without and with prefetch lists: {counts}"


class RecomputedAgain(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for index in (0, 1, 0):
            x = checkpoint(self[index], x, use_reentrant=False)
        return x


@reproduction()
def frozen_unit_stays_unsharded() -> str:
    first, second = layers(2), layers(2)
    model = shard(RecomputedAgain(first, second), units=[first[0].requires_grad_(False), first, second])
    model(data()).sum().backward()
    return f"unsharded after backward: {[n for n, p in model.named_parameters() if type(p) is nn.Parameter]}"
