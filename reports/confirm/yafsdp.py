"""The faults behind reports/expected/ya-fsdp.toml, without the harness. Arguments choose some."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from launcher import main, reproduction
from pieces import Routed, data, distance, evaluate_inside_a_step, layers, recurrent_beside_plain, step
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh


def shard(model: Any, **options: Any) -> Any:
    from ya_fsdp import fully_shard

    mesh = init_device_mesh("sim", (dist.get_world_size(),))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)


def beside_plain(loop: Callable[[Any, Any], object], model: Any = None, **options: Any) -> str:
    plain = Routed(*layers()) if model is None else model
    sharded = shard(copy.deepcopy(plain), **options)
    loop(plain, sgd(plain))
    loop(sharded, sgd(sharded))
    return distance({n: t.full_tensor() for n, t in sharded.state_dict().items()}, plain.state_dict())


@dataclass
class Boxed:
    tensor: Tensor


class Passing(nn.Sequential):
    """`send` runs in a unit on its output, and `receive` outside."""

    def __init__(self, send: Callable[[Tensor], Any], receive: Callable[[Any], Tensor]) -> None:
        super().__init__(*layers(5))
        self.receive = receive
        for layer in self:
            layer.register_forward_hook(lambda _, __, output: send(output))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = self.receive(layer(x))
        return x


@reproduction(accelerator=True)
def control() -> str:
    return beside_plain(step, Passing(torch.clone, torch.clone))


@reproduction(accelerator=True)
def second_forward() -> None:
    model = shard(layers())
    with torch.no_grad():
        model(data())
    model(data())


@reproduction(accelerator=True)
def units_run_in_another_order() -> None:
    shard(Routed(*layers()))(data(), (2, 1, 0))


@reproduction(world_size=1, accelerator=True)
def one_rank() -> str:
    return beside_plain(step, layers(5))


@reproduction(accelerator=True)
def tie_across_units() -> str:
    model = layers()
    model[2].weight = model[0].weight
    return beside_plain(step, model)


@reproduction(accelerator=True)
def forward_before_the_step() -> str:
    return beside_plain(evaluate_inside_a_step, reshard_after_forward=False)


@reproduction(accelerator=True)
def output_in_a_dataclass() -> str:
    return beside_plain(step, Passing(Boxed, lambda boxed: boxed.tensor))


@reproduction(accelerator=True)
def in_place_on_a_view() -> str:
    return beside_plain(step, Passing(lambda x: (x * 1).view(-1), lambda x: x.mul_(2).view(2, 4)))


@reproduction(accelerator=True)
def dict_argument_is_copied() -> str:
    class Noting(nn.Linear):
        def forward(self, x: Tensor, notes: dict[str, int]) -> Tensor:
            notes["calls"] = 1
            return super().forward(x)

    notes: dict[str, int] = {}
    shard(nn.Sequential(Noting(4, 4)))[0](data().requires_grad_(), notes)
    return f"the unit wrote one note, and the caller has {len(notes)}"


@reproduction(accelerator=True)
def unused_parameter_in_mixed_precision() -> None:
    from ya_fsdp import MixedPrecisionPolicy

    model = layers(1)
    model[0].spare = nn.Parameter(data(8, 8))
    shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))(data().bfloat16()).sum().backward()


@reproduction(accelerator=True)
def ranks_use_different_units() -> str:
    plain, route = Routed(*layers()), (dist.get_rank(),)
    return distance({"output": shard(copy.deepcopy(plain))(data(), route)}, {"output": plain(data(), route)})


@reproduction(accelerator=True)
def recurrent_layer_keeps_its_first_weights() -> str:
    from ya_fsdp import fully_shard

    mesh = init_device_mesh("sim", (dist.get_world_size(),))
    return recurrent_beside_plain(lambda model: fully_shard(model, mesh=mesh))


if __name__ == "__main__":
    main()
