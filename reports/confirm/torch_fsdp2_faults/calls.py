"""Faults in what a unit takes and returns, and in what class it has."""

import abc
from collections import defaultdict

import torch
from launcher import reproduction
from pieces import Caching, Derived, Positioned, Unpacking, data, layers, recurrent_beside_plain
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch_fsdp2_faults.common import shard


@reproduction()
def defaultdict_argument() -> None:
    shard(Unpacking(4, 4))(defaultdict(int, x=data().requires_grad_()), lambda box: box["x"])


@reproduction()
def dataclass_with_a_derived_field() -> None:
    shard(Unpacking(4, 4))(Derived(data().requires_grad_()), lambda box: box.twice)


@reproduction()
def cast_loses_the_containers_class() -> str:
    model = shard(Unpacking(4, 4), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    seen: list[type] = []
    model(type("Features", (dict,), {})(x=data()), lambda box: seen.append(type(box)) or box["x"])  # type: ignore[func-returns-value]
    return f"a subclass of dict arrives as {seen[0].__name__}"


@reproduction()
def output_in_a_plain_object() -> None:
    shard(Caching())(data()).sum().backward()


@reproduction()
def unit_returns_its_weight() -> None:
    shard(Positioned())(data())


@reproduction()
def first_base_is_no_module() -> None:
    interface = type("Interface", (abc.ABC,), {})
    shard(type("Layer", (interface, nn.Linear), {})(4, 4))


@reproduction()
def columns_in_inference_mode() -> None:
    model = shard(layers(), shard_placement_fn=lambda parameter: Shard(parameter.dim() - 1))
    with torch.inference_mode():
        model(data())


@reproduction(world_size=1)
def one_rank_in_inference_mode() -> None:
    model = shard(layers())
    with torch.inference_mode():
        model(data())


@reproduction()
def listed_module_runs_again() -> None:
    class Probing(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            output = super().forward(x)
            self.stored = self[0](output)
            return output

    model = Probing(*layers(2))
    shard(model, units=[list(model)])
    (model(data()).sum() + model.stored.sum()).backward()


@reproduction(accelerator=True)
def recurrent_layer_keeps_its_first_weights() -> str:
    return recurrent_beside_plain(lambda model: shard(model, units=[]))


@reproduction()
def size_argument_becomes_a_tuple() -> None:
    x = data().requires_grad_()
    shard(Unpacking(4, 4))((x, x.shape), lambda box: box[0] / box[1].numel())


@reproduction()
def module_list_with_a_forward() -> None:
    class Chain(nn.ModuleList):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self[0](x)

    shard(Chain(layers(1)))(data())


class Halves(torch.Tensor):
    """A subclass that is gathered as two tensors."""

    def fsdp_pre_all_gather(self, mesh: object) -> object:
        return (self.as_subclass(torch.Tensor) / 2,) * 2, None

    def fsdp_post_all_gather(self, outputs: list[torch.Tensor], *_: object, **__: object) -> object:
        raise RuntimeError(f"the subclass got back {len(outputs)} of its 2 tensors")


@reproduction(world_size=1)
def one_rank_gathers_one_tensor_of_an_extension() -> None:
    model = shard(layers(1))
    model[0].weight._local_tensor = model[0].weight._local_tensor.as_subclass(Halves)
    model(data())
