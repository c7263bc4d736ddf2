"""A model's state, whole or rank by rank, under the names of the unsharded model.

Every function here is collective: all ranks of the model call it. The loaders check everything, on
all ranks, before they change anything.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..core.gather import gather_now
from ..core.initialization import broadcast
from ..core.shard import ShardedParameter, find_shard
from ..core.topology import Topology
from ..core.tree import original_name, settle, units_in

LOCAL_STATE_FORMAT = 1


def own_state(model: nn.Module) -> dict[str, Any]:
    """The model's own tensors by name: shards, buffers and ignored parameters, and any extra state."""
    settle(model)
    state = model.state_dict(keep_vars=True)
    return {name: shard.param if (shard := find_shard(value)) else value for name, value in state.items()}


def local_state(model: nn.Module) -> dict[str, Any]:
    """`own_state` with each shard as a plain tensor."""
    return {
        name: shard.local if (shard := find_shard(value)) else value
        for name, value in own_state(model).items()
    }


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    settle(model)
    return {
        original_name(name): shard.param if (shard := find_shard(param)) else param
        for name, param in model.named_parameters()
    }


def gather_whole(
    model: nn.Module, select: Callable[[ShardedParameter], torch.Tensor | None]
) -> dict[ShardedParameter, torch.Tensor]:
    """Whole CPU copies of the shard-shaped tensors that `select` picks, gathered one unit at a time."""
    wholes: dict[ShardedParameter, torch.Tensor] = {}
    for unit in units_in(model):
        picked = {
            shard: shard.unwrap(tensor)
            for shard in unit.shards
            if shard not in wholes and (tensor := select(shard)) is not None
        }
        gathered = gather_now(list(picked.values()), [shard.layout for shard in picked])
        for shard, local in zip(picked, gathered, strict=True):
            wholes[shard] = shard.layout.whole(local).to("cpu", copy=True)
    return wholes


@torch.no_grad()
def make_whole(model: nn.Module, state: dict[str, Any], prefix: str = "") -> None:
    """Replace the tensors of `model` in `state` by whole CPU copies in their original dtypes."""
    wholes = gather_whole(model, lambda shard: shard.param)
    dtypes = {
        id(table[name]): dtype for unit in units_in(model) for (table, name), dtype in unit.buffer_dtypes
    }
    for name, value in state.items():
        if name.startswith(prefix) and isinstance(value, torch.Tensor):
            shard = find_shard(value)
            state[name] = (
                wholes[shard] if shard else value.detach().to("cpu", dtypes.get(id(value)), copy=True)
            )


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """What the unsharded model's `state_dict()` would be, on the CPU of every rank."""
    state = own_state(model)
    make_whole(model, state)
    return state


@torch.no_grad()
def full_gradients(model: nn.Module) -> dict[str, torch.Tensor | None]:
    """The whole, reduced gradient of each parameter, on the CPU of every rank."""

    def grad_or_zeros(shard: ShardedParameter) -> torch.Tensor:
        return torch.zeros_like(shard.local) if shard.param.grad is None else shard.param.grad

    def whole_grad(param: nn.Parameter) -> torch.Tensor | None:
        if param.grad is None:
            return None
        return wholes[shard] if (shard := find_shard(param)) else param.grad.to("cpu", copy=True)

    params = named_parameters(model)
    wholes = gather_whole(model, grad_or_zeros)
    return {name: whole_grad(param) for name, param in params.items()}


def whole_shapes(state: Mapping[str, Any]) -> dict[str, torch.Size | None]:
    """The shapes that the unsharded model has for the entries of `own_state`."""
    return {
        name: shard.layout.whole_shape if (shard := find_shard(value)) else shape_of(value)
        for name, value in state.items()
    }


def shape_of(value: object) -> torch.Size | None:
    return value.shape if isinstance(value, torch.Tensor) else None


def mismatches(
    expected: Mapping[str, torch.Size | None], given: Mapping[str, torch.Size | None], *, strict: bool = True
) -> list[str]:
    problems = [
        f"size mismatch for {name}: the state has {given[name]} and the model {shape}"
        for name, shape in expected.items()
        if name in given and shape is not None and given[name] != shape
    ]
    if strict:
        problems += [f"missing key {name!r}" for name in expected if name not in given]
        problems += [f"unexpected key {name!r}" for name in given if name not in expected]
    return problems


def refuse_together(model: nn.Module, problems: list[str]) -> None:
    """Raise on every rank if any rank has problems with the state that it was given."""
    refused = bool(problems)
    for topology in dict.fromkeys(unit.config.topology for unit in units_in(model)):
        flag = torch.tensor([refused], dtype=torch.int64, device=topology.device)
        refused = bool(topology.all_max(flag).item())
    if refused:
        reasons = "; ".join(problems) or "another rank's state is wrong"
        raise RuntimeError(f"This state does not fit the model, and nothing was loaded: {reasons}")


def load_full_state_dict(model: nn.Module, state: Mapping[str, Any], *, strict: bool = True) -> Any:
    """Load an unsharded model's state, which every rank holds. Returns the missing and unexpected keys."""
    own = own_state(model)
    given = {name: shape_of(value) for name, value in state.items()}
    refuse_together(model, mismatches(whole_shapes(own), given, strict=strict))
    pieces = {
        name: shard.layout.shard_of(value) if (shard := find_shard(own.get(name))) else value
        for name, value in state.items()
    }
    return load_pieces(model, pieces, strict=strict)


def load_pieces(model: nn.Module, pieces: dict[str, Any], *, strict: bool = True) -> Any:
    """Load tensors that have the shapes of `local_state`, through the modules' usual hooks."""
    own = own_state(model)
    if any(isinstance(value, torch.Tensor) and value.is_meta for value in own.values()):
        raise RuntimeError("The model is on the meta device. Call to_empty(device=...) before loading.")
    pieces = {
        name: shard.wrap(value) if (shard := find_shard(own.get(name))) else value
        for name, value in pieces.items()
    }
    result = nn.Module.load_state_dict(model, pieces, strict=strict)
    missing, unexpected = _among(own, result.missing_keys), _among(pieces, result.unexpected_keys)
    return result._replace(missing_keys=missing, unexpected_keys=unexpected)


def _among(keys: Mapping[str, Any], reported: list[str]) -> list[str]:
    """PyTorch reports keys by the module tree, where FSDP1's wrappers have a level that their keys lack."""
    by_plain_name = {key.replace("module.", ""): key for key in keys}
    return [by_plain_name.get(key.replace("module.", ""), key) for key in reported]


def _positions(model: nn.Module) -> list[list[int]]:
    topologies = dict.fromkeys(unit.config.topology for unit in units_in(model))
    return [[topology.shard_rank, topology.shard_size] for topology in topologies]


def local_state_dict(model: nn.Module) -> dict[str, Any]:
    """A CPU copy of this rank's part of the model. Only the same rank of the same mesh can load it."""
    tensors = {
        name: value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)
        for name, value in local_state(model).items()
    }
    return {"format": LOCAL_STATE_FORMAT, "positions": _positions(model), "model": tensors}


def load_local_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load what `local_state_dict` returned on this rank."""
    scalars = _scalars(model)
    if state.get("format") != LOCAL_STATE_FORMAT:
        problems = [f"it does not come from local_state_dict() in format {LOCAL_STATE_FORMAT}"]
    elif state["positions"] != _positions(model):
        problems = [f"it was saved at [rank, size] {state['positions']}, not {_positions(model)}"]
    else:
        expected = {name: shape_of(value) for name, value in local_state(model).items()}
        given = {name: shape_of(value) for name, value in state["model"].items()}
        for name, topology in scalars.items():
            if topology.shard_rank > 0 and given.get(name) == (0,):
                given[name] = expected[name]
        problems = mismatches(expected, given)
    refuse_together(model, problems)
    pieces = dict(state["model"])
    for name, topology in scalars.items():
        pieces[name] = pieces[name].clone() if topology.shard_rank == 0 else pieces[name].new_empty(1)
        broadcast([pieces[name]], [topology.shard_group] if topology.shard_group else [], topology.device)
    load_pieces(model, pieces)


def _scalars(model: nn.Module) -> dict[str, Topology]:
    """In format 1, only the first rank of a shard group is sure to have a scalar parameter's value."""
    return {
        name: shard.layout.topology
        for name, value in own_state(model).items()
        if (shard := find_shard(value)) and shard.layout.is_replicated
    }
