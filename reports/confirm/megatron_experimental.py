"""The faults behind reports/expected/megatron-fsdp-experimental.toml, without the harness."""

import copy
import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from launcher import main, reproduction
from pieces import Routed, Turning, data, distance, layers, races_in, step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint


def shard(model: Any, nested: bool = True) -> tuple[Any, Any]:
    from megatron_fsdp import experimental as library

    mesh = init_device_mesh("sim", (dist.get_world_size(),))
    placements = library.Placements([0], [library.Flat()], [library.Flat()], [library.Flat()])
    for unit in (*(model.children() if nested else ()), model):
        library.fully_shard(unit, mesh, placements)
    library.fully_shard_optimizer(optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    return model, optimizer


def whole(model: nn.Module) -> dict[str, torch.Tensor]:
    from megatron_fsdp.uneven_dtensor import uneven_dtensor_to_full_tensor as gather

    return {name: gather(t) if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}


def beside_plain(loop: Callable[[Any, Any], object], plain: Any, nested: bool = True) -> str:
    model, optimizer = shard(copy.deepcopy(plain), nested)
    loop(model, optimizer)
    loop(plain, torch.optim.SGD(plain.parameters(), lr=0.1))
    return distance(whole(model), plain.state_dict())


@reproduction()
def one_unused_parameter_stops_its_unit() -> str:
    return beside_plain(lambda *run: step(*run, (0, 2)), Routed(*layers()), nested=False)


@reproduction()
def tied_weight_stops_its_unit() -> str:
    model = layers()
    model[2].weight = model[0].weight
    return beside_plain(step, model, nested=False)


@reproduction()
def recomputed_unit_stays_whole() -> str:
    class Recomputed(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=False)
            return x

    return beside_plain(step, Recomputed(*layers()))


@reproduction()
def unused_prefetch_goes_stale() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        model(data()).sum().backward()
        step(model, optimizer, (0, 2))

    return beside_plain(loop, Routed(*layers()))


@reproduction()
def unused_prefetch_races_with_the_step() -> str:
    (model, optimizer), x = shard(Routed(*layers())), data()

    def evaluate_and_step() -> None:
        model(x).sum().backward()
        with torch.no_grad():
            model(x, (0,))
        optimizer.step()

    return races_in(evaluate_and_step)


@reproduction(world_size=1)
def unit_without_a_backward_races_with_the_state() -> str:
    class Observer(nn.Linear):
        def forward(self, x: torch.Tensor) -> Any:
            return None

    class Observed(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            self[0](x)
            return self[1](x)

    (model, optimizer), x = shard(Observed(Observer(1, 1), layers()[0])), data()

    def step_and_save() -> None:
        model(x).sum().backward()
        optimizer.step()
        for tensor in whole(model).values():
            tensor.cpu()

    return races_in(step_and_save)


@reproduction()
def output_in_a_dict() -> None:
    class Boxed(nn.Linear):
        def forward(self, x: torch.Tensor) -> Any:
            return {"output": super().forward(x)}

    model = layers(1).append(Boxed(4, 4, device=data().device))
    shard(model)[0](data())["output"].sum().backward()


@reproduction()
def frozen_root_is_freed_early() -> None:
    model = layers()
    model[0].requires_grad_(False), model[2].requires_grad_(False)
    shard(model[1], nested=False)
    shard(model, nested=False)[0](data()).sum().backward()


@reproduction()
def in_place_on_an_output() -> None:
    shard(layers())[0](data()).add_(1)


@reproduction()
def output_left_out_of_the_loss() -> None:
    class Fork(nn.Sequential):
        def forward(self, x: torch.Tensor) -> Any:
            return self[0](x), self[1](x)

    model, optimizer = shard(Fork(*layers(2)), nested=False)
    for index in (0, 1):
        model(data())[index].sum().backward()
        optimizer.zero_grad()


@reproduction()
def parameter_in_no_group() -> None:
    model = shard(layers(), nested=False)[0]
    optimizer = torch.optim.SGD(list(model.parameters())[1:], lr=0.1)
    for _ in range(2):
        step(model, optimizer)


@reproduction()
def main_weights_are_rounded() -> str:
    return distance(whole(shard(layers().bfloat16())[0]), layers().state_dict())


@reproduction()
def ranks_use_different_units() -> str:
    model, optimizer = shard(Routed(*layers()))
    plain = Routed(*layers())
    step(model, optimizer, (0, 1 + dist.get_rank()))
    (sum(plain(data(), (0, 1 + rank)).sum() for rank in range(2)) / 2).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    return distance(whole(model), plain.state_dict())


@reproduction()
def gradients_survive_an_exception() -> str:
    def loop(model: Any, optimizer: Any) -> None:
        hook = model[1].register_full_backward_hook(lambda *_: 1 / 0)
        with suppress(ZeroDivisionError):
            step(model, optimizer)
        hook.remove()
        optimizer.zero_grad()
        step(model, optimizer)

    return beside_plain(loop, layers(), nested=False)


@reproduction()
def deleted_model_stays() -> str:
    torch.autograd.set_multithreading_enabled(False)  # its thread would keep the last graph a moment
    shard(layers(width=128))[0](data(1, 128)).sum().backward()
    gc.collect()
    return f"{torch.accelerator.memory_allocated()} bytes are left"


@reproduction()
def complex_weights_turn_real() -> str:
    model, _ = shard(Turning())
    return distance({"output": model(data())}, {"output": Turning()(data())})


if __name__ == "__main__":
    main(redirect_cuda=True)
