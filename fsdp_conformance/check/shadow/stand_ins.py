"""Puts the stand-ins behind PyTorch's names."""

import dataclasses
import inspect
import sys
from typing import Any

from torch.distributed import fsdp

from fsdp_conformance.check.shadow import api, composable, wrapper, wrapping

_FUNCTIONS = {
    "fully_shard": composable.fully_shard,
    "register_fsdp_forward_method": composable.register_fsdp_forward_method,
}


def functions() -> dict[str, Any]:
    """What takes the place of each function that `torch.distributed.fsdp` exports."""
    real = {name: getattr(fsdp, name) for name in fsdp.__all__ if inspect.isfunction(getattr(fsdp, name))}
    held = {name: api.held_function(name, each, _FUNCTIONS.get(name)) for name, each in real.items()}
    held["fully_shard"].state = composable.state_of
    return held


def wrapper_members() -> dict[str, Any]:
    options = [field.name for field in dataclasses.fields(wrapping.Arguments)]
    return api.held_members(fsdp.FullyShardedDataParallel, wrapper.FullyShardedDataParallel, options)


def install() -> None:
    """Once in a process. Modules that have already imported FSDP's names get the stand-ins too."""
    for name, member in wrapper_members().items():
        setattr(wrapper.FullyShardedDataParallel, name, member)
    stand_ins = functions() | {"FullyShardedDataParallel": wrapper.FullyShardedDataParallel}
    by_id = {id(getattr(fsdp, name)): each for name, each in stand_ins.items()}
    for module in list(sys.modules.values()):
        if issubclass(type(module), type(sys)):
            # Asking a lazy module for anything would make it import its contents.
            names = object.__getattribute__(module, "__dict__")
            names.update({name: by_id[id(value)] for name, value in names.items() if id(value) in by_id})
