"""The faults behind reports/expected/torch-fsdp1*.toml, without the harness. Arguments choose some.

They run with `use_orig_params=True`, or with `False` when the variable FLAT is set.
"""

import copy
import gc
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launcher import main, reproduction
from pieces import (
    Routed,
    data,
    device,
    distance,
    evaluate_inside_a_step,
    layer_in_two_blocks,
    layers,
    races_in,
    step,
)
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

OFFLOAD = fsdp.CPUOffload(offload_params=True)


def wrap(model: nn.Module, nested: bool = True, **options: Any) -> Any:
    policy = ModuleWrapPolicy({nn.Linear}) if nested else None
    return FSDP(
        model, auto_wrap_policy=policy, device_id=device(), use_orig_params=not os.getenv("FLAT"), **options
    )


def beside_plain(loop: Callable[[Any, Any], object], model: Any = None, **options: Any) -> str:
    plain = layers() if model is None else model
    wrapped = wrap(copy.deepcopy(plain), **options)
    for each in (plain, wrapped):
        loop(each, torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.5))
    return distance(wrapped.state_dict(), plain.state_dict())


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
    wrap(layers()[0])(data(2, 3, 4)).add_(1).sum().backward()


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


def forward_then_step(model: Any, optimizer: Any) -> None:
    model(data())
    step(model, optimizer)


@reproduction()
def mixed_precision_after_a_forward_without_backward() -> str:
    return beside_plain(forward_then_step, mixed_precision=fsdp.MixedPrecision(torch.bfloat16))


@reproduction(world_size=1)
def frozen_unit_after_a_forward_without_backward() -> str:
    model = layers()
    model[1].requires_grad_(False)
    return beside_plain(forward_then_step, model)


@reproduction(world_size=1)
def root_parameters_unused_in_a_step() -> None:
    model = Routed(*layers())
    model[0] = wrap(model[0], nested=False)
    optimizer = torch.optim.SGD((wrapped := wrap(model, nested=False)).parameters(), lr=0.1)
    step(wrapped, optimizer, (0,))
    step(wrapped, optimizer)
    wrapped.state_dict()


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
def own_local_state_is_rejected() -> object:
    model = wrap(layers())
    with FSDP.state_dict_type(model, fsdp.StateDictType.LOCAL_STATE_DICT):
        return model.load_state_dict(model.state_dict())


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


@reproduction()
def state_of_a_tie_across_units() -> str:
    model = layers()
    model[2].weight = model[0].weight
    model[2] = wrap(model[2], nested=False)
    return f"a 4 by 4 weight comes out as {wrap(model, nested=False).state_dict()['0.weight'].shape}"


@reproduction(world_size=4)
def sharded_optimizer_state_over_tensor_parallelism() -> str:
    _, model = split_two_ways(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    optimizer.step()
    before = [state["momentum_buffer"].clone() for state in optimizer.state.values()]
    dcp.save(state := get_optimizer_state_dict(model, optimizer), checkpoint_id="saved")
    dcp.load(state, checkpoint_id="saved")
    set_optimizer_state_dict(model, optimizer, state)
    after = [state["momentum_buffer"] for state in optimizer.state.values()]
    return f"momentum survived: {all(map(torch.equal, before, after))}"


@reproduction()
def local_state_after_a_forward(**options: Any) -> str:
    model = wrap(layers(), nested=False, **options)
    before = model(data())
    before.sum().backward()
    with FSDP.state_dict_type(model, fsdp.StateDictType.LOCAL_STATE_DICT):
        saved = copy.deepcopy(model.state_dict())
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model(data())
        model.load_state_dict(saved)
    return distance({"output": model(data())}, {"output": before})


@reproduction()
def reading_sharded_state_takes_a_step() -> str:
    model = wrap(layers())
    optimizer = torch.optim.AdamW(model.parameters())
    get_optimizer_state_dict(model, optimizer)
    return f"step counts before any step: {[float(state['step']) for state in optimizer.state.values()]}"


@reproduction(world_size=4)
def optimizer_state_in_a_subgroup() -> object:
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][dist.get_rank() // 2]
    model = wrap(layers(), process_group=group)
    step(model, optimizer := torch.optim.AdamW(model.parameters()))
    return list(FSDP.optim_state_dict(model, optimizer, group=group))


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
def replicas_with_one_shard_each() -> str:
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model = wrap(layers(), device_mesh=mesh, sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD)
    (model(data()).sum() * (dist.get_rank() + 1)).backward()
    return f"a gradient that the ranks should agree on: {next(model.parameters()).grad.flatten()[0]}"


def split_two_ways(shards: int) -> tuple[Any, Any]:
    mesh = init_device_mesh("cpu", (shards, 2), mesh_dim_names=("shard", "tensor"))
    plain = layers(2)
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = wrap(parallelize_module(layers(2), mesh["tensor"], plan), nested=False, device_mesh=mesh["shard"])
    for each in (plain, model):
        each(data()).sum().backward()
    return plain, model


@reproduction(world_size=4)
def clipping_over_tensor_parallelism() -> str:
    plain, model = split_two_ways(2)
    wanted = nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    return f"norm {model.clip_grad_norm_(1.0)}, where plain PyTorch has {wanted}"


@reproduction()
def tensor_parallelism_with_one_shard() -> object:
    _, model = split_two_ways(1)
    model.state_dict()
    return model(data())


@reproduction()
def optimizer_from_before_wrapping() -> str:
    plain, model = layers(), layers()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
    step(plain, optimizers[0])
    step(model := wrap(model), optimizers[1])
    return distance(model.state_dict(), plain.state_dict())


@reproduction()
def meta_init_unties() -> str:
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    state = wrap(model, nested=False).state_dict()
    return f"still tied: {torch.equal(state['0.weight'], state['1.weight'])}"


@reproduction()
def tie_across_units() -> str:
    model = layers()
    model[2].weight = model[0].weight
    return beside_plain(step, model)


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

    def evaluate_and_step() -> None:
        model(x).sum().backward()
        with torch.no_grad():
            model(x)
        optimizer.step()

    return races_in(evaluate_and_step)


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
def scaler_races_with_offloaded_gradients() -> str:
    model, scaler = wrap(layers(), cpu_offload=OFFLOAD), ShardedGradScaler("sim")
    scaler.scale(model(data()).sum()).backward()
    return races_in(lambda: scaler.step(torch.optim.SGD(model.parameters(), lr=0.1)))


@reproduction(world_size=1, accelerator=True)
def tied_weight_without_sync_on_one_rank() -> None:
    model = layers()
    model[2].weight = model[0].weight
    model = wrap(model, nested=False, mixed_precision=fsdp.MixedPrecision(torch.float16))
    with model.no_sync():
        model(data()).sum().backward()
    step(model, torch.optim.SGD(model.parameters(), lr=0.1))


@reproduction(accelerator=True)
def saving_in_the_background() -> None:
    dcp.async_save(get_model_state_dict(wrap(layers())), checkpoint_id="saved").result()


@reproduction(accelerator=True)
def order_check_fails_to_name_parameters() -> None:
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    wrap(Routed(*layers()))(data(), (dist.get_rank(),))


@reproduction(accelerator=True)
def plain_number_in_optimizer_state() -> None:
    model = wrap(layers())
    step(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))
    for state in optimizer.state.values():
        state["count"] = 1
    config = fsdp.FullOptimStateDictConfig(rank0_only=True)
    FSDP.set_state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)
    FSDP.optim_state_dict_to_load(model, optimizer, FSDP.optim_state_dict(model, optimizer))


@reproduction()
def lora_in_mixed_precision() -> None:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(layers(), LoraConfig(r=2, target_modules=["1"]))
    adapters = CustomPolicy(lambda module: isinstance(module, nn.Linear) and module.weight.requires_grad)
    low = fsdp.MixedPrecision(torch.bfloat16)
    FSDP(model, auto_wrap_policy=adapters, device_id=device(), mixed_precision=low)(data())


@reproduction(world_size=4)
def tensor_parallel_sum_is_narrow() -> str:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor"))
    model = parallelize_module(nn.LayerNorm(4), mesh["tensor"], SequenceParallel(sequence_dim=0))
    wide = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
    model = wrap(model, nested=False, device_mesh=mesh["shard"], mixed_precision=wide)
    (model(data(1, 4)).to_local().sum() * (256, 1)[mesh["tensor"].get_local_rank()]).backward()
    with FSDP.summon_full_params(model, with_grads=True):
        return f"256 + 1 = {model.bias.grad.to_local()[0]}"


@reproduction()
def change_after_an_evaluation_is_lost() -> str:
    model = wrap(layers(), nested=False)
    held = list(model.parameters())
    with torch.no_grad():
        before = model(data())
        for parameter in held:
            parameter.mul_(0.5)
        return f"after halving the weights, the output is unchanged: {torch.equal(model(data()), before)}"


@reproduction(accelerator=True)
def loading_an_empty_shard_needs_cuda() -> None:
    state = get_model_state_dict(wrap(nn.Linear(4, 1, device=device())))
    dcp.save(state, checkpoint_id="saved")
    dcp.load(state, checkpoint_id="saved")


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


if __name__ == "__main__":
    main()
