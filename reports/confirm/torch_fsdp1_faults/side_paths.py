"""Faults on paths that also have a more common one, and in the tools around FSDP1."""

import os
from typing import Any

import torch
import torch.distributed as dist
from launcher import reproduction
from pieces import Storing, data, layers, races_in, step
from torch import Tensor, nn
from torch.distributed.checkpoint import load, save
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, StateDictType
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_fsdp1_faults.common import wrap
from torch_fsdp1_faults.pairs import FULL, OFFLOAD, stepped

NO_SHARD = ShardingStrategy.NO_SHARD


def local_state(model: Any) -> object:
    with FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
        return list(model.state_dict())


@reproduction()
def local_state_on_a_mesh() -> object:
    return local_state(wrap(layers(), device_mesh=init_device_mesh("cpu", (2,))))


@reproduction(world_size=4)
def local_state_in_a_subgroup() -> object:
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][dist.get_rank() % 2]
    return local_state(wrap(layers(), process_group=group))


@reproduction(accelerator=True)
def full_state_with_offload_and_buffers() -> object:
    model = layers()
    model.register_buffer("count", torch.zeros(1))
    stepped(model := wrap(model, cpu_offload=OFFLOAD))
    return dcp.set_model_state_dict(model, dcp.get_model_state_dict(model, options=FULL), options=FULL)


@reproduction()
def folder_from_before_unfreezing() -> None:
    model = layers()
    model[1].requires_grad_(False)
    optimizer = stepped(model := wrap(model))
    save(dcp.get_optimizer_state_dict(model, optimizer), checkpoint_id="folder")
    step(model.requires_grad_(True), optimizer)
    load(dcp.get_optimizer_state_dict(model, optimizer), checkpoint_id="folder")


@reproduction()
def second_backward_is_not_averaged() -> str:
    model = wrap(layers(), sharding_strategy=NO_SHARD)
    for loss in [model(data()).sum() * (dist.get_rank() + 1) for _ in range(2)]:
        loss.backward()
    return f"a gradient that the ranks should agree on: {next(model.parameters()).grad.flatten()[0]}"


@reproduction(accelerator=True)
def unsharded_reentrant_checkpoint_races() -> str:
    class Block(nn.Sequential):
        def forward(self, x: Tensor) -> Tensor:
            return checkpoint(self[1], self[0](x), use_reentrant=True)

    model, x = wrap(Block(*layers(2)), nested=False, sharding_strategy=NO_SHARD), data()
    return races_in(lambda: model(x).sum().backward())


@reproduction(accelerator=True)
def idle_offloaded_unit_keeps_an_overflow() -> str:
    class Taught(nn.Sequential):
        def forward(self, x: Tensor) -> Tensor:
            with torch.no_grad():
                hint = self[1](x)
            return self[0](x) + hint

    model = wrap(Taught(*layers(2)), cpu_offload=OFFLOAD)
    for factor in (torch.inf, 1.0):
        model.zero_grad()
        (model(data()).sum() * factor).backward()
        norm = model.clip_grad_norm_(1.0)
    return f"the norm of the step after an overflow is {norm}"


@reproduction()
def scaler_with_a_fused_optimizer() -> str:
    model, scaler = wrap(layers()), ShardedGradScaler("cpu")
    scaler.scale(model(data()).sum()).backward()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    return "stepped"


@reproduction()
def flat_mixed_precision_after_a_forward_without_backward() -> None:
    os.environ["FLAT"] = "1"
    optimizer = stepped(model := wrap(layers(), mixed_precision=MixedPrecision(torch.bfloat16)))
    model(data())
    step(model, optimizer)


@reproduction()
def selective_checkpoint_over_units() -> None:
    class Outer(nn.Sequential):
        def forward(self, x: Tensor) -> Tensor:
            return checkpoint(super().forward, x, use_reentrant=False, context_fn=keep_products)

    def keep_products() -> Any:
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    model = layers(4)
    model[1].requires_grad_(False)
    stepped(wrap(Outer(*model, nn.Tanh())))


@reproduction()
def dict_argument_is_copied() -> str:
    class Noting(nn.Linear):
        def forward(self, x: Tensor, notes: dict[str, bool]) -> Tensor:  # type: ignore[override]
            notes["written"] = True
            return super().forward(x)

    wrap(Noting(4, 4), nested=False, mixed_precision=MixedPrecision(torch.bfloat16))(data(), notes := {})
    return f"the caller's dict holds {notes}"


@reproduction()
def inputs_gradient_before_the_backward() -> str:
    model, x = wrap(layers()), data().requires_grad_()
    loss = model(x).square().sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
    return "trained"


@reproduction()
def loss_on_a_stored_tensor() -> None:
    wrap(nn.Sequential(wrap(unit := Storing(*layers()), nested=False)), nested=False)(data())
    unit.stored.sum().backward()
