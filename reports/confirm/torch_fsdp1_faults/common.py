"""What the reproductions in this folder share."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from pieces import (
    data,
    device,
    distance,
    layers,
    step,
)
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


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


def forward_then_step(model: Any, optimizer: Any) -> None:
    model(data())
    step(model, optimizer)
