"""An optimizer's state, keyed by the parameters' original names instead of their positions."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..core.shard import ShardedParameter, find_shard
from .model import gather_whole, named_parameters, refuse_together

# What torch.optim keeps once for each parameter. For a scalar parameter, shape alone cannot tell.
_COUNTERS = frozenset({"step", "mu", "mu_product", "eta"})


def is_elementwise(key: str, shape: torch.Size | None, param_shape: torch.Size) -> bool:
    """Whether a state entry has a value for each element of its parameter, and is sharded with it."""
    return key not in _COUNTERS and shape == param_shape


def _broadcasts(shape: torch.Size, param_shape: torch.Size) -> bool:
    """Whether it is the parameter's shape, or that of a statistic of its rows or columns."""
    return len(shape) == len(param_shape) and all(
        a in (1, b) for a, b in zip(shape, param_shape, strict=True)
    )


def placed_like(param: torch.Tensor, value: Any) -> Any:
    """A statistic of a DTensor's rows or columns is small, so every rank keeps all of it."""
    if not (isinstance(param, DTensor) and isinstance(value, torch.Tensor) and value.dim()):
        return value
    return DTensor.from_local(value, param.device_mesh)


def group_names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    names = {param: name for name, param in named_parameters(model).items()}
    try:
        return [[names[param] for param in group["params"]] for group in optimizer.param_groups]
    except KeyError:
        raise ValueError("The optimizer holds a parameter that is not one of this model's.") from None


def own_optimizer_state(
    model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`state`, by default `optimizer.state_dict()`, by name. Its tensors are the optimizer's own."""
    groups = group_names(model, optimizer)
    names = [name for group in groups for name in group]
    state = optimizer.state_dict() if state is None else state
    return {
        "state": {names[index]: dict(entries) for index, entries in state["state"].items()},
        "param_groups": [
            {**group, "params": members} for group, members in zip(state["param_groups"], groups, strict=True)
        ],
    }


def is_sharded(key: str, value: object, shard: ShardedParameter) -> bool:
    """Whether an entry of an optimizer's own state is sharded with its parameter."""
    shape = shard.layout.whole_shape if isinstance(value, DTensor) else shard.param.shape
    return is_elementwise(key, getattr(value, "shape", None), shape)


def full_optimizer_state_dict(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The state with whole tensors, on the CPU of every rank. Collective."""
    return whole_optimizer_state(model, own_optimizer_state(model, optimizer))


def whole_optimizer_state(model: nn.Module, own: Mapping[str, Any]) -> dict[str, Any]:
    params = named_parameters(model)
    whole = {name: dict.fromkeys(entries) for name, entries in own["state"].items()}
    for key in sorted({key for entries in whole.values() for key in entries}):
        values = {name: entries[key] for name, entries in own["state"].items() if key in entries}
        pieces: dict[ShardedParameter, torch.Tensor] = {
            shard: value
            for name, value in values.items()
            if (shard := find_shard(params[name])) and is_sharded(key, value, shard)
        }
        gathered = gather_whole(model, pieces.get)
        for name, value in values.items():
            shard = find_shard(params[name])
            whole[name][key] = gathered[shard] if shard in gathered else cpu_copy(value)
    return {"state": whole, "param_groups": copy.deepcopy(own["param_groups"])}


def cpu_copy(value: Any) -> Any:
    if isinstance(value, DTensor):  # Such as statistics of a parameter's rows.
        value = value.full_tensor()
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def optimizer_mismatches(
    model: nn.Module,
    optimizer: Optimizer,
    param_groups: list[dict[str, Any]],
    shapes: Mapping[str, Mapping[str, torch.Size | None]],
) -> list[str]:
    """Why a saved state, whose entries have these whole shapes, does not fit; empty if it does."""
    groups = group_names(model, optimizer)
    if [set(group["params"]) for group in param_groups] != [set(names) for names in groups]:
        return ["the optimizer's parameter groups hold other parameters"]
    params = named_parameters(model)
    problems = []
    for name, entries in shapes.items():
        if not any(name in names for names in groups):
            problems.append(f"unexpected optimizer state for {name!r}")
            continue
        shard = find_shard(params[name])
        expected = shard.layout.whole_shape if shard else params[name].shape
        problems += [
            f"size mismatch for {key} of {name}: the state has {shape} and the model {expected}"
            for key, shape in entries.items()
            if shape and not _broadcasts(shape, expected)
        ]
    return problems


def load_full_optimizer_state_dict(model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Load what `full_optimizer_state_dict` returned, at any world size. Collective."""
    shapes = {
        name: {key: getattr(value, "shape", None) for key, value in entries.items()}
        for name, entries in state["state"].items()
    }
    refuse_together(model, optimizer_mismatches(model, optimizer, state["param_groups"], shapes))
    load_optimizer_pieces(model, optimizer, optimizer_pieces(model, state), state["param_groups"])


def optimizer_pieces(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """This rank's part of the entries of a whole or sharded state, by name."""
    params = named_parameters(model)

    def piece(name: str, key: str, value: Any) -> Any:
        shard = find_shard(params[name])
        if shard and is_elementwise(key, getattr(value, "shape", None), shard.layout.whole_shape):
            value = shard.unwrap(value) if isinstance(value, DTensor) else shard.layout.shard_of(value)
            return shard.wrap(cpu_copy(value.contiguous()))
        # A copy, or the optimizer would train the caller's tensors.
        return placed_like(params[name], cpu_copy(value))

    return {
        name: {key: piece(name, key, value) for key, value in entries.items()}
        for name, entries in state["state"].items()
    }


def load_optimizer_pieces(
    model: nn.Module, optimizer: Optimizer, pieces: dict[str, Any], param_groups: list[dict[str, Any]]
) -> None:
    groups = zip(param_groups, group_names(model, optimizer), strict=True)
    optimizer.load_state_dict(
        {"state": pieces, "param_groups": [{**group, "params": names} for group, names in groups]}
    )
