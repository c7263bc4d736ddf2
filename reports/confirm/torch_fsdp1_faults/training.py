"""Faults in forward, backward and the optimizer's step."""

import copy
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
from launcher import reproduction
from pieces import (
    Routed,
    Viewing,
    data,
    device,
    distance,
    evaluate_inside_a_step,
    layer_in_two_blocks,
    layers,
    step,
)
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint
from torch_fsdp1_faults.common import beside_plain, forward_then_step, wrap


@reproduction()
def two_forwards_then_two_backwards() -> None:
    model = wrap(layers(), nested=False)
    for loss in [model(data()).sum(), model(data()).sum()]:
        loss.backward()


@reproduction()
def retained_graph() -> None:
    loss = wrap(layers(), nested=False)(data()).sum()
    loss.backward(retain_graph=True)
    loss.backward()


@reproduction()
def in_place_on_a_view() -> None:
    wrap(Viewing(layers()[0]), nested=False)(data()).add_(1).sum().backward()


@reproduction()
def unit_used_only_without_sync() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        with getattr(model, "no_sync", nullcontext)():
            model(data()).sum().backward()
        step(model, optimizer, (0, 2))

    return beside_plain(loop, Routed(*layers()))


@reproduction()
def local_sums_are_low_precision() -> object:
    model = wrap(
        nn.Linear(2, 2, bias=False), mixed_precision=fsdp.MixedPrecision(torch.bfloat16, torch.float32)
    )
    for weight, context in ((512, model.no_sync), (1, model.no_sync), (1, nullcontext)):
        with context():
            (model(torch.ones(1, 2)).float().sum() * weight).backward()
    return f"512 + 1 + 1 = {next(model.parameters()).grad[0]}"


@reproduction()
def unused_parameters_keep_moving() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        step(model, optimizer)
        step(model, optimizer, (0, 2))

    return beside_plain(loop, Routed(*layers()), nested=False)


@reproduction()
def ranks_use_different_units() -> str:
    plain = Routed(*layers())
    output = wrap(copy.deepcopy(plain))(data(), (dist.get_rank(),))
    return distance({"output": output}, {"output": plain(data(), (dist.get_rank(),))})


@reproduction()
def forward_before_the_step() -> str:
    return beside_plain(evaluate_inside_a_step, nested=False)


@reproduction()
def mixed_precision_after_a_forward_without_backward() -> str:
    return beside_plain(forward_then_step, mixed_precision=fsdp.MixedPrecision(torch.bfloat16))


@reproduction(world_size=1)
def frozen_unit_after_a_forward_without_backward() -> str:
    model = layers()
    model[1].requires_grad_(False)
    return beside_plain(forward_then_step, model)


@reproduction(world_size=1)
def root_parameters_unused_in_a_step() -> str:
    model = Routed(*layers())
    model[0] = wrap(model[0], nested=False)
    optimizer = torch.optim.SGD((wrapped := wrap(model, nested=False)).parameters(), lr=0.1)
    step(wrapped, optimizer, (0,))
    wrapped(data()).sum().backward()
    trained = [p for p in wrapped.parameters() if p.grad is not None and p.grad.any()]
    return f"{len(trained)} parameters have a gradient, and 6 should"


@reproduction()
def after_an_exception_in_backward() -> object:
    model = wrap(layers())
    model.module[1].register_full_backward_hook(lambda *_: 1 / 0)
    with suppress(ZeroDivisionError):
        model(data()).sum().backward()
    return model.state_dict()


@reproduction()
def training_on_after_an_exception_in_backward() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        step(model, optimizer)
        hook = model[1].register_full_backward_hook(lambda *_: 1 / 0)
        with suppress(ZeroDivisionError):
            step(model, optimizer)
        hook.remove()
        optimizer.zero_grad()
        for _ in range(2):
            step(model, optimizer)

    return beside_plain(loop)


@reproduction()
def reentrant_checkpoint_of_a_unit_called_twice() -> str:
    class Twice(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            x = self[0](x)
            for index in (1, 2, 3, 1):
                x = checkpoint(self[index], x, use_reentrant=True)
            return x

    low = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
    return beside_plain(step, Twice(*layers(4)), mixed_precision=low)


@reproduction()
def several_reentrant_checkpoints_in_one_unit() -> None:
    class Segments(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            x = checkpoint(self[1], self[0](x), use_reentrant=True)
            return checkpoint(self[2], x, use_reentrant=True)

    wrap(Segments(*layers()), nested=False)(data()).sum().backward()


@reproduction(world_size=4)
def infinity_norm_with_tiny_units() -> str:
    def norms(model: Any, clip: Callable[[], torch.Tensor]) -> list[float]:
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(3):
            (model(data(4, 2)) - 3).square().sum().backward()
            found.append(round(float(clip()), 3))
            optimizer.step()
            optimizer.zero_grad()
        return found

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 1))
    model = wrap(copy.deepcopy(plain))
    wanted = norms(plain, lambda: nn.utils.clip_grad_norm_(plain.parameters(), 0.01, torch.inf))
    return f"norms {norms(model, lambda: model.clip_grad_norm_(0.01, torch.inf))}; plain PyTorch: {wanted}"


@reproduction()
def optimizer_from_before_wrapping() -> str:
    plain, model = layers(), layers()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
    step(plain, optimizers[0])
    step(model := wrap(model), optimizers[1])
    return distance(model.state_dict(), plain.state_dict())


@reproduction()
def tie_across_units() -> str:
    model = layers()
    model[2].weight = model[0].weight
    return beside_plain(step, model)


@reproduction(world_size=1, accelerator=True)
def tied_weight_without_sync_on_one_rank() -> None:
    model = layers()
    model[2].weight = model[0].weight
    model = wrap(model, nested=False, mixed_precision=fsdp.MixedPrecision(torch.float16))
    with model.no_sync():
        model(data()).sum().backward()
    step(model, torch.optim.SGD(model.parameters(), lr=0.1))


@reproduction(accelerator=True)
def order_check_fails_to_name_parameters() -> None:
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    wrap(Routed(*layers()))(data(), (dist.get_rank(),))


@reproduction()
def lora_in_mixed_precision() -> None:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(layers(), LoraConfig(r=2, target_modules=["1"]))
    adapters = CustomPolicy(lambda module: isinstance(module, nn.Linear) and module.weight.requires_grad)
    low = fsdp.MixedPrecision(torch.bfloat16)
    FSDP(model, auto_wrap_policy=adapters, device_id=device(), mixed_precision=low)(data())


@reproduction()
def change_after_an_evaluation_is_lost() -> str:
    model = wrap(layers(), nested=False)
    held = list(model.parameters())
    with torch.no_grad():
        before = model(data())
        for parameter in held:
            parameter.mul_(0.5)
        return f"after halving the weights, the output is unchanged: {torch.equal(model(data()), before)}"


@reproduction()
def module_in_two_units() -> str:
    return beside_plain(step, layer_in_two_blocks())


@reproduction()
def ignored_buffer_is_cast_under_a_policy() -> str:
    ignored = nn.BatchNorm1d(4, affine=False)
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), ignored))
    FSDP(
        model,
        auto_wrap_policy=ModuleWrapPolicy({nn.Sequential}),
        ignored_modules=[ignored],
        mixed_precision=fsdp.MixedPrecision(buffer_dtype=torch.float64, _module_classes_to_ignore=()),
        device_id=device(),
    ).check_is_root()
    return f"the ignored module's buffer is now {ignored.get_buffer('running_mean').dtype}"


@reproduction(accelerator=True)
def no_shard_accumulates_a_tied_weight() -> None:
    tied: Any = layers()
    tied[2].weight = tied[0].weight
    model = FSDP(
        tied,
        sharding_strategy=fsdp.ShardingStrategy.NO_SHARD,
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16),
        use_orig_params=True,
        device_id=device(),
    )
    for syncs in (False, True):
        with nullcontext() if syncs else model.no_sync():
            model(data()).sum().backward()
