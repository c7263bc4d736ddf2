"""The faults behind reports/expected/simple-fsdp.toml, without the harness. Arguments choose some."""

import copy
import runpy
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist
from launcher import main, reproduction
from pieces import Routed, data, distance, layers, step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

SOURCE = metadata.distribution("torchtitan").locate_file("torchtitan/experiments/simple_fsdp/simple_fsdp.py")


def shard(model: nn.Module) -> Any:
    data_parallel = runpy.run_path(str(SOURCE))["data_parallel"]
    return data_parallel(model, init_device_mesh("cpu", (dist.get_world_size(),)), mode="fully_shard")


@reproduction()
def frozen_parameters_train() -> str:
    model = shard(layers().requires_grad_(False))
    return f"frozen before sharding; requires_grad after: {[p.requires_grad for p in model.parameters()]}"


@reproduction()
def tied_weights_come_apart() -> str:
    model = layers()
    model[2].weight = model[0].weight
    step(shard(model), torch.optim.SGD(model.parameters(), lr=0.1))
    state = model.state_dict()
    return f"still equal: {torch.equal(state['0.weight'].full_tensor(), state['2.weight'].full_tensor())}"


@reproduction()
def ranks_use_different_modules() -> str:
    plain, route = Routed(*layers()), (dist.get_rank(),)
    return distance({"output": shard(copy.deepcopy(plain))(data(), route)}, {"output": plain(data(), route)})


if __name__ == "__main__":
    main()
