"""Faults in forward, backward and the optimizer's step."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from launcher import reproduction
from pieces import (
    Recomputed,
    RecomputedTwice,
    Routed,
    Viewing,
    data,
    distance,
    layer_in_two_blocks,
    layers,
    step,
)
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_fsdp2_faults.common import sgd, shard, whole


def beside_plain(loop: Callable[[Any], object], model: Any = None, **options: Any) -> str:
    plain = layers() if model is None else model
    sharded = shard(copy.deepcopy(plain), **options)
    loop(plain)
    loop(sharded)
    return distance(whole(sharded), plain.state_dict())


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

    return beside_plain(loop, Viewing(layers()[0]), units=())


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
def module_in_two_units() -> str:
    return beside_plain(step, layer_in_two_blocks())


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
def part_of_a_list_has_two_backwards() -> str:
    model = Routed(*layers(4))
    loss = shard(model, units=[[model[1], model[2]], model[3]])(data(), (0, 1, 3)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return "trained"


@reproduction()
def recomputed_list_after_a_backward_that_is_not_the_last() -> str:
    model = Recomputed(*layers(2))
    model[0].requires_grad_(False)
    shard(model, units=[[model[0], model[1]]])
    for is_last in (False, True):
        model.set_is_last_backward(is_last)
        model(data()).sum().backward()
    return "trained"


@reproduction()
def part_of_a_list_stays_whole() -> str:
    model = Routed(*layers())
    shard(model, units=[[model[1], model[2]]])(data(), (0, 1))
    return f"after the forward, the list's weight is a {type(model[1].weight).__name__}"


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
