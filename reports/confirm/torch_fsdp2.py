"""The faults behind reports/expected/torch-fsdp2.toml, without the harness. Arguments choose some."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from launcher import main, reproduction
from pieces import (
    RecomputedTwice,
    Routed,
    data,
    device,
    distance,
    layer_in_two_blocks,
    layers,
    races_in,
    step,
)
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

FULL = dcp.StateDictOptions(full_state_dict=True)


def shard(model: Any, units: Any = None, **options: Any) -> Any:
    options = {"mesh": init_device_mesh(device().type, (dist.get_world_size(),))} | options
    for unit in (*(model.children() if units is None else units), model):
        fully_shard(unit, **options)
    return model


def whole(model: nn.Module) -> dict[str, torch.Tensor]:
    return {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in model.state_dict().items()}


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=0.1)


def beside_plain(loop: Callable[[Any], object], model: Any = None, **options: Any) -> str:
    plain = layers() if model is None else model
    sharded = shard(copy.deepcopy(plain), **options)
    loop(plain)
    loop(sharded)
    return distance(whole(sharded), plain.state_dict())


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
def gradient_dtype_is_dropped() -> str:
    model = layers().bfloat16()
    for parameter in model.parameters():
        parameter.grad_dtype = torch.float32
    shard(model)(data().bfloat16()).sum().backward()
    return f"gradients of {next(p.grad.dtype for p in model.parameters())}"


@reproduction()
def in_place_on_a_view() -> str:
    def loop(model: Any) -> None:
        optimizer = sgd(model)
        model(data(2, 3, 4)).add_(1).sum().backward()
        optimizer.step()

    return beside_plain(loop, layers()[0])


@reproduction()
def optimizer_after_a_forward() -> str:
    def loop(model: Any) -> None:
        model(data())
        step(model, sgd(model))

    return beside_plain(loop, reshard_after_forward=False)


@reproduction()
def optimizer_from_before_wrapping() -> str:
    plain, model = layers(), layers()
    optimizer = sgd(model)
    step(shard(model), optimizer)
    step(plain, sgd(plain))
    return distance(whole(model), plain.state_dict())


@reproduction()
def evaluation_before_the_step() -> str:
    def loop(model: Any) -> None:
        optimizer = sgd(model)
        for _ in range(2):
            model(data()).sum().backward()
            with torch.no_grad():
                model(data())
            optimizer.step()
            optimizer.zero_grad()

    return beside_plain(loop, reshard_after_forward=False)


@reproduction()
def unfreeze_after_evaluation() -> str:
    def loop(model: Any) -> None:
        optimizer = sgd(model)
        with torch.no_grad():
            model(data())
        model[1].requires_grad_(True)
        step(model, optimizer)
        step(model, optimizer)

    model = layers()
    model[1].requires_grad_(False)
    return beside_plain(loop, model, reshard_after_forward=False)


@reproduction()
def unfreeze_in_mixed_precision() -> str:
    model = layers()
    model[1].requires_grad_(False)
    optimizer = sgd(shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))
    step(model, optimizer)
    model[1].requires_grad_(True)
    step(model, optimizer)
    return "trained"


@reproduction()
def gradients_survive_reset_iter_state() -> str:
    class Brittle(nn.Sequential):
        fails = True

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            hidden = self[0](x)
            if self.fails:
                hidden.register_hook(lambda _: 1 / 0)
            return self[1](hidden)

    def loop(model: Any) -> None:
        optimizer = sgd(model)
        with suppress(ZeroDivisionError):
            model(data()).sum().backward()
        model[0].fails = False
        getattr(model, "reset_iter_state", lambda: None)()
        optimizer.zero_grad()
        step(model, optimizer)

    return beside_plain(loop, nn.Sequential(Brittle(*layers(2))))


@reproduction()
def reentrant_checkpoint_of_a_unit_called_twice() -> str:
    return beside_plain(lambda model: step(model, sgd(model)), RecomputedTwice(*layers()))


class Branches(nn.Sequential):
    def forward(self, x: torch.Tensor, branch: int) -> torch.Tensor:
        return self[branch](x)


def train_branches(units: bool) -> str:
    plain = Branches(*layers(2))
    model = shard(copy.deepcopy(plain), None if units else ())
    optimizers = sgd(plain), sgd(model)
    (plain(data(), 0).sum() + plain(data(), 1).sum()).div(2).backward()
    model(data(), dist.get_rank()).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    return distance(whole(model), plain.state_dict())


@reproduction()
def ranks_use_different_parameters() -> str:
    return train_branches(units=False)


@reproduction()
def ranks_use_different_units() -> str:
    return train_branches(units=True)


@reproduction()
def infinity_norm_of_an_empty_shard() -> object:
    model = shard(nn.Linear(4, 1))
    model(data()).sum().backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 1.0, torch.inf)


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


@reproduction()
def group_made_again() -> str:
    for _ in range(2):
        group = dist.new_group()
        whole(shard(layers(), mesh=DeviceMesh.from_group(group, "cpu")))
        dist.destroy_process_group(group)
    return "both rounds worked"


@reproduction(accelerator=True)
def full_state_with_offload_and_buffers() -> object:
    model = nn.Sequential(*layers(), nn.BatchNorm1d(4, device=device()))
    state = copy.deepcopy(model.state_dict())
    return dcp.set_model_state_dict(shard(model, offload_policy=CPUOffloadPolicy()), state, options=FULL)


@reproduction(accelerator=True)
def offload_step_races_with_an_evaluation() -> str:
    model, x = shard(layers(), offload_policy=CPUOffloadPolicy()), data()
    optimizer = sgd(model)

    def evaluate_and_step() -> None:
        model(x).sum().backward()
        with torch.no_grad():
            model(x)
        optimizer.step()

    return races_in(evaluate_and_step)


@reproduction()
def module_in_two_units() -> str:
    return beside_plain(step, layer_in_two_blocks())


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
    model, x = shard(layers(), mp_policy=MixedPrecisionPolicy(torch.bfloat16)), data()
    for layer in model:
        layer.set_all_reduce_hook(lambda mean: None)
    return races_in(lambda: model(x).sum().backward())


@reproduction(world_size=1)
def divide_factor_is_applied_twice() -> str:
    model = shard(nn.Linear(4, 4))
    model.set_gradient_divide_factor(4.0)
    model.set_force_sum_reduction_for_comms(True)
    model(data(1, 4)).sum().backward()
    return f"the bias's gradient is {float(model.bias.grad.full_tensor()[0])}, and should be 0.25"


@reproduction()
def training_after_inference_mode() -> str:
    def loop(model: Any) -> None:
        optimizer = sgd(model)
        with torch.inference_mode():
            model(data())
        step(model, optimizer)

    return beside_plain(loop)


@reproduction()
def dual_input() -> object:
    model = shard(layers())
    with forward_ad.dual_level():
        return model(forward_ad.make_dual(data(), data()))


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


@reproduction()
def full_state_of_a_stateless_optimizer() -> None:
    model = shard(layers())
    step(model, optimizer := sgd(model))
    state = dcp.get_optimizer_state_dict(model, optimizer, options=FULL)
    dcp.set_optimizer_state_dict(model, optimizer, state, options=FULL)


def second_microbatch_uses_more(defer: str, **options: Any) -> None:
    model = shard(Routed(*layers()), units=(), **options)
    for last in (False, True):
        getattr(model, defer)(last)
        model(data(), (0, 1, 2) if last else (0, 1)).sum().backward()


@reproduction()
def layer_joins_an_accumulation_in_mixed_precision() -> None:
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    second_microbatch_uses_more("set_requires_gradient_sync", mp_policy=policy)


@reproduction(world_size=4)
def layer_joins_a_deferred_all_reduce() -> None:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    second_microbatch_uses_more("set_requires_all_reduce", mesh=mesh)


@reproduction()
def selective_checkpoint_over_units() -> None:
    keep_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    stem, *rest = layers(6)
    inner = nn.Sequential(*rest[1:])
    block = nn.Sequential(rest[0], inner, nn.Tanh())
    model = shard(nn.Sequential(stem, block), units=(stem, *rest, inner, block))
    model.forward = lambda x: checkpoint(block, stem(x), use_reentrant=False, context_fn=keep_products)
    model(data()).sum().backward()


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


@reproduction(world_size=4, accelerator=True)
def hybrid_keeps_every_reduced_buffer() -> str:
    mesh = init_device_mesh("sim", (2, 2), mesh_dim_names=("replicate", "shard"))
    beyond = []
    for depth in (4, 16):
        model = shard(layers(depth, 128), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        loss = model(data(1, 128)).sum()
        torch.accelerator.reset_peak_memory_stats()
        loss.backward()
        beyond.append(torch.accelerator.max_memory_allocated() - torch.accelerator.memory_allocated())
    return f"backward's peak above what it leaves, for 4 and 16 layers: {beyond} bytes"


@reproduction()
def part_of_a_list_runs() -> str:
    model = Routed(*layers())
    shard(model, units=[[model[1], model[2]]])
    for _ in range(2):
        hidden = model(data(3, 4), (0, 1))
        for chunk in hidden.detach().requires_grad_().chunk(3):
            model[2](chunk).sum().backward()
        hidden.sum().backward()
    return "no error"


@reproduction()
def member_of_a_list_is_not_cast() -> str:
    model = layers()
    policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
    shard(model, [[model[0], model[1]], model[2]], mp_policy=policy)(data()).sum().backward()
    return f"the first member returns {model[0](data()).dtype}"


@reproduction()
def integer_parameter() -> str:
    model = layers()
    model.codes = nn.Parameter(torch.ones(4, dtype=torch.int8), requires_grad=False)
    return f"sharded as {shard(model).codes.dtype}"


@dataclass
class Boxed:
    value: torch.Tensor


@reproduction()
def dataclass_output() -> str:
    model = layers(2)
    model[1].register_forward_hook(lambda _, __, output: Boxed(output))
    shard(model)(data()).value.sum().backward()
    return "no error"


@reproduction()
def tie_across_units() -> str:
    model = layers()
    model[2].weight = model[0].weight
    return beside_plain(lambda model: step(model, sgd(model)), model)


@reproduction()
def gradients_survive_an_exception() -> str:
    def loop(model: Any) -> None:
        optimizer, hook = sgd(model), model[0].register_full_backward_hook(lambda *_: 1 / 0)
        with suppress(ZeroDivisionError):
            model(data().requires_grad_()).sum().backward()
        hook.remove()
        optimizer.zero_grad()
        step(model, optimizer)

    return beside_plain(loop, units=[])


if __name__ == "__main__":
    main()
