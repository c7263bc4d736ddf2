"""What the reproductions in this folder share."""

from typing import Any

import torch
import torch.distributed as dist
from pieces import (
    device,
)
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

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
