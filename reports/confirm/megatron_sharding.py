"""The faults behind reports/expected/megatron-fsdp.toml, without the harness. Arguments choose some."""

import copy
import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from launcher import main, reproduction
from pieces import RecomputedTwice, Routed, data, device, distance, layer_in_two_blocks, layers, races_in
from torch import nn
from torch.distributed.device_mesh import init_device_mesh


class Unit(nn.Sequential):
    pass


def with_root_parameters() -> Routed:
    first, *others = layers(4)
    return Routed(first, *map(Unit, others))


def wrap(model: nn.Module, unit: type = nn.Linear, **options: Any) -> Any:
    from megatron_fsdp import fully_shard_model

    mesh = init_device_mesh("sim", (dist.get_world_size(), 1), mesh_dim_names=("shard", "tensor"))
    return fully_shard_model(
        model, mesh, "shard", tp_dim="tensor", fsdp_unit_modules=[unit], device=device(), **options
    )


def whole(model: Any) -> dict[str, torch.Tensor]:
    from megatron_fsdp.uneven_dtensor import uneven_dtensor_to_full_tensor as gather

    return {name.removeprefix("module."): gather(tensor) for name, tensor in model.state_dict().items()}


def update(model: Any) -> None:
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    if hasattr(model, "zero_grad_buffer"):
        model.install_optimized_model_weights()
    clear(model)


def clear(model: Any) -> None:
    model.zero_grad()
    if hasattr(model, "zero_grad_buffer"):
        model.zero_grad_buffer()


def step(model: Any) -> None:
    model(data()).sum().backward()
    update(model)


def beside_plain(loop: Callable[[Any], object], model: Any = None, unit: type = nn.Linear) -> str:
    plain = Routed(*layers()) if model is None else model
    wrapped = wrap(copy.deepcopy(plain), unit)
    loop(plain)
    loop(wrapped)
    return distance(whole(wrapped), plain.state_dict())


@reproduction()
def failed_load_is_half_applied() -> str:
    plain = with_root_parameters()
    plain.register_buffer("count", torch.zeros((), device=device()))
    model = wrap(plain, Unit)
    step(model)
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    plain.count += 1
    model(data())
    try:
        model.load_state_dict(saved)
    except RuntimeError:
        return f"the load raised, and yet took the buffer from 1 to {float(plain.count)}"
    return "the load succeeded"


@reproduction()
def main_weights_are_rounded() -> str:
    """It computes in the dtype that the model has, so the model must be cast before wrapping."""
    return distance(whole(wrap(layers().bfloat16())), layers().state_dict())


@reproduction()
def control() -> str:
    return beside_plain(step)


@reproduction()
def optimizer_wrapper_takes_a_step() -> str:
    from megatron_fsdp import fully_shard_optimizer

    model = wrap(layers())
    fully_shard_optimizer(torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1))
    return f"before any training, {distance(whole(model), layers().state_dict())}"


@reproduction(world_size=3)
def small_matrix_across_two_shards() -> object:
    shapes = ((3, 3), (3,), (7,), (1,), (5, 3), (1, 11), (2, 3, 5), (3, 1, 1, 2))
    model = nn.ParameterList(torch.zeros(shape, device=device()) for shape in shapes)
    return list(whole(wrap(model, nn.ParameterList)))


@reproduction()
def scalar_parameter() -> str:
    model = layers()
    model[0].gain = nn.Parameter(torch.tensor(3.0, device=device()))
    return f"a scalar 3 reads as {whole(wrap(model))['0.gain']!r}"


@reproduction()
def meta_init_leaves_buffers() -> str:
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False))
    wrap(model, init_model_with_meta_device=True)
    return f"the running mean is on {model[1].running_mean.device}"


@reproduction()
def weight_tied_three_ways() -> str:
    model = layers()
    model[1].weight = model[2].weight = model[0].weight
    return beside_plain(step, model, nn.Sequential)


@reproduction()
def module_in_two_units() -> str:
    return beside_plain(step, nn.Sequential(*(Unit(*block) for block in layer_in_two_blocks())), Unit)


@reproduction()
def second_backward() -> None:
    model = wrap(layers())
    for loss in [model(data()).sum(), model(data()).sum()]:
        loss.backward()


@reproduction()
def output_in_a_dict() -> None:
    class Boxing(nn.Sequential):
        def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"value": super().forward(x)}

    wrap(nn.Sequential(Boxing(*layers())), Boxing)(data())["value"].sum().backward()


@reproduction()
def in_place_on_an_output() -> str:
    def loop(model: Any) -> None:
        model(data()).add_(1).sum().backward()
        update(model)

    return beside_plain(loop, layers()[0])


@reproduction()
def reentrant_checkpoint_of_a_unit_called_twice() -> str:
    return beside_plain(step, RecomputedTwice(*layers()))


@reproduction()
def forward_before_the_step() -> str:
    def loop(model: Any) -> None:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(data()).sum().backward()
        with torch.no_grad():
            model(data())
        optimizer.step()
        getattr(model, "install_optimized_model_weights", lambda: None)()
        optimizer.zero_grad()
        clear(model)
        step(model)

    return beside_plain(loop, with_root_parameters(), Unit)


@reproduction()
def gradients_survive_an_exception() -> str:
    def loop(model: Any) -> None:
        hook = getattr(model, "module", model)[1].register_full_backward_hook(lambda *_: 1 / 0)
        with suppress(ZeroDivisionError):
            model(data()).sum().backward()
        hook.remove()
        clear(model)
        step(model)

    return beside_plain(loop)


@reproduction()
def ranks_use_different_units() -> str:
    plain = Routed(*layers(2))
    model = wrap(copy.deepcopy(plain))
    (plain(data(), (0,)).sum() + plain(data(), (1,)).sum()).div(2).backward()
    model(data(), (dist.get_rank(),)).sum().backward()
    update(plain)
    update(model)
    return distance(whole(model), plain.state_dict())


@reproduction()
def prefetch_races_with_the_step() -> str:
    model, x = wrap(with_root_parameters(), Unit), data()
    model.suggested_AG_prefetch_size = 20

    def evaluate_and_step() -> None:
        model(x).sum().backward()
        with torch.no_grad():
            model(x, (0, 1))
        model.install_optimized_model_weights()

    return races_in(evaluate_and_step)


@reproduction()
def deleted_model_stays() -> str:
    torch.autograd.set_multithreading_enabled(False)  # its thread would keep the last graph a moment
    wrap(layers(width=128))(data(1, 128)).sum().backward()
    gc.collect()
    return f"bytes left: {torch.accelerator.memory_allocated()}"


@reproduction()
def optimizer_wrapper_with_a_weight_tied_three_ways() -> None:
    from megatron_fsdp import fully_shard_optimizer

    model = layers().append(Unit(*layers(1)))
    model[1].weight = model[2].weight = model[0].weight
    fully_shard_optimizer(
        torch.optim.SGD(wrap(model, Unit).parameters(), lr=0.1, weight_decay=0.1, foreach=True)
    )


if __name__ == "__main__":
    main(redirect_cuda=True)
