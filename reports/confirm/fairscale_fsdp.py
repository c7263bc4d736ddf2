"""The faults behind reports/expected/fairscale.toml, without the harness. Arguments choose some."""

import copy
import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from launcher import main, reproduction
from pieces import (
    Routed,
    data,
    device,
    distance,
    evaluate_and_step,
    evaluate_inside_a_step,
    layer_in_two_blocks,
    layers,
    races_in,
    step,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

OFFLOAD = {"move_params_to_cpu": True}


def wrap(model: Any, nested: bool = True, **options: Any) -> Any:
    from fairscale.nn import FullyShardedDataParallel

    if options.get("move_params_to_cpu"):
        model.cpu()
    for index in range(len(model) if nested else 0):
        model[index] = wrap(model[index], nested=False, **options)
    groups = {"process_group": dist.group.WORLD, "process_group_reduce_scatter": dist.group.WORLD}
    return FullyShardedDataParallel(model, compute_device=device(), bucket_cap_mb=0, **groups, **options)


def beside_plain(loop: Callable[[Any, Any], object], model: Any = None, **options: Any) -> str:
    plain = Routed(*layers()) if model is None else model
    wrapped = wrap(copy.deepcopy(plain), **options)
    loop(plain, torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.5))
    loop(wrapped, torch.optim.SGD(wrapped.parameters(), lr=0.1, momentum=0.5))
    return distance(wrapped.state_dict(), plain.state_dict())


def with_root_parameters(model: Any, **options: Any) -> Any:
    """The middle layer is a unit, and the root keeps the others."""
    model[1] = wrap(model[1], nested=False, **options)
    return wrap(model, nested=False, **options)


@reproduction()
def control() -> str:
    return beside_plain(step)


@reproduction()
def second_backward() -> None:
    model = wrap(layers(), nested=False)
    for loss in [model(data()).sum(), model(data()).sum()]:
        loss.backward()


@reproduction()
def offloaded_unit_called_twice() -> None:
    wrap(Routed(*layers()), reshard_after_forward=False, **OFFLOAD)(data(), (0, 1, 2, 0)).sum().backward()


@reproduction()
def inputs_are_always_cast_to_float16() -> object:
    return wrap(layers(), mixed_precision=True, compute_dtype=torch.bfloat16)(data()).dtype


@dataclass
class Boxed:
    value: torch.Tensor


@reproduction()
def input_in_a_dataclass_is_not_cast() -> str:
    class Unboxing(nn.Linear):
        def forward(self, box: Any) -> Any:
            return box.value.dtype

    model = wrap(nn.Sequential(Unboxing(4, 4, device=data().device)), mixed_precision=True)
    return f"it arrives as {model(Boxed(data()))}"


@reproduction()
def state_of_a_frozen_root() -> object:
    model = layers()
    model[0].requires_grad_(False)
    model[2].requires_grad_(False)
    wrapped = with_root_parameters(model)
    wrapped(data()).sum().backward()
    return list(wrapped.state_dict())


@reproduction()
def loading_shards_before_any_forward() -> object:
    return wrap(layers()).load_local_state_dict(wrap(layers()).local_state_dict())


@reproduction()
def unit_never_called() -> str:
    return beside_plain(lambda *both: step(*both, (0, 2)))


@reproduction()
def unit_skipped_later() -> str:
    return beside_plain(lambda *both: (step(*both), step(*both, (0, 2))))


@reproduction()
def output_in_a_dataclass() -> None:
    @dataclass
    class Box:
        value: torch.Tensor

    class Boxing(nn.Sequential):
        def forward(self, x: torch.Tensor) -> Box:
            return Box(super().forward(x))

    wrap(Boxing(*layers()), nested=False)(data()).value.sum().backward()


@reproduction()
def only_the_second_output_is_used() -> None:
    class Fork(nn.Sequential):
        def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return self[0](x), self[1](x)

    model = nn.Sequential(layers()[0], wrap(Fork(*layers(2)), nested=False))
    wrap(model, nested=False)(data())[1].sum().backward()


@reproduction()
def in_place_on_a_view() -> None:
    wrap(layers()[0], nested=False)(data(2, 3, 4)).add_(1).sum().backward()


class Checkpointed(nn.Sequential):
    def forward(self, x: torch.Tensor, reentrant: bool) -> torch.Tensor:
        x = checkpoint(self[1], self[0](x), use_reentrant=reentrant)
        return checkpoint(self[2], x, use_reentrant=reentrant)


@reproduction()
def non_reentrant_checkpoint() -> str:
    return beside_plain(lambda *both: step(*both, False), Checkpointed(*layers()))


@reproduction()
def several_reentrant_checkpoints_in_one_unit() -> str:
    return beside_plain(lambda *both: step(*both, True), Checkpointed(*layers()), nested=False)


@reproduction()
def tie_across_units() -> str:
    model = layers()
    model[2].weight = model[0].weight
    return beside_plain(step, model)


@reproduction()
def ranks_use_different_units() -> str:
    plain, route = Routed(*layers()), (dist.get_rank(),)
    return distance({"output": wrap(copy.deepcopy(plain))(data(), route)}, {"output": plain(data(), route)})


@reproduction()
def forward_before_the_step() -> str:
    return beside_plain(evaluate_inside_a_step, nested=False)


@reproduction()
def gradients_survive_an_exception() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        step(model, optimizer)
        hook = model[1].register_full_backward_hook(lambda *_: 1 / 0)
        with suppress(ZeroDivisionError):
            model(data()).sum().backward()
        hook.remove()
        optimizer.zero_grad()
        step(model, optimizer)
        step(model, optimizer)

    return beside_plain(loop)


@reproduction()
def offload_overwrites_gradients() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        model(data()).sum().backward()
        step(model, optimizer)

    return beside_plain(loop, nested=False, **OFFLOAD)


@reproduction()
def offload_after_an_evaluation() -> None:
    model = wrap(layers(), **OFFLOAD).eval()
    model(data())
    model.train()(data()).sum().backward()


@reproduction()
def offloaded_unit_without_parameters() -> object:
    return list(wrap(layers(), **OFFLOAD).state_dict())


@reproduction()
def offload_step_races_with_an_evaluation() -> str:
    model, x = wrap(layers(), **OFFLOAD), data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return races_in(lambda: evaluate_and_step(model, optimizer, x))


@reproduction()
def frozen_units_stay_whole() -> str:
    peaks = []
    for frozen in (False, True):
        model = layers(12, 128)
        model[1:].requires_grad_(not frozen)
        loss = wrap(model)(data(1, 128)).sum()
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        loss.backward()
        peaks.append(torch.accelerator.max_memory_allocated() - before)
    return f"bytes that backward adds: {peaks[0]} when all layers train, {peaks[1]} when one does"


@reproduction()
def deleted_model_stays() -> str:
    torch.autograd.set_multithreading_enabled(False)  # its thread would keep the last graph a moment
    wrap(layers(width=128))(data(1, 128)).sum().backward()
    gc.collect()
    return f"bytes left: {torch.accelerator.memory_allocated()}"


@reproduction()
def module_in_two_units() -> str:
    return beside_plain(step, layer_in_two_blocks())


if __name__ == "__main__":
    main(redirect_cuda=True)
