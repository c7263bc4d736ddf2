"""The wrapper's functions on optimizer state. Saved states go by the parameters' original names."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ..core.shard import find_shard
from ..core.tree import units_in
from ..state.model import named_parameters
from ..state.optimizer import is_sharded, optimizer_pieces, own_optimizer_state, whole_optimizer_state
from . import options
from .state_types import TypedState
from .views import as_dtensor

State = dict[str, Any]
Group = dist.ProcessGroup | None


class OptimizerStates:
    @staticmethod
    def optim_state_dict(
        model: nn.Module, optim: Optimizer, optim_state_dict: State | None = None, group: Group = None
    ) -> State:
        """The state, of the model's state-dict type. Collective."""
        settings = TypedState.get_state_dict_type(model)
        config: Any = settings.optim_state_dict_config
        given = optim.state_dict() if optim_state_dict is None else optim_state_dict
        of_parameters, common = _split(given)
        own = own_optimizer_state(model, optim, of_parameters)
        device = torch.device("cpu") if config.offload_to_cpu else units_in(model)[0].config.device
        if settings.state_dict_type is options.StateDictType.FULL_STATE_DICT:
            saved = _whole(model, own, device, config.rank0_only, group)
        else:
            saved = _sharded(model, own, device)
        saved.get("state", {}).update(copy.deepcopy(common))
        return saved

    @staticmethod
    def optim_state_dict_to_load(
        model: nn.Module,
        optim: Optimizer,
        optim_state_dict: State,
        is_named_optimizer: bool = False,
        load_directly: bool = False,
        group: Group = None,
    ) -> State:
        """What `optim.load_state_dict` takes. Under `rank0_only`, the first rank's argument counts."""
        if getattr(TypedState.get_state_dict_type(model).optim_state_dict_config, "rank0_only", False):
            optim_state_dict = _from_first_rank(optim_state_dict, group)
        loadable = _loadable(model, optim_state_dict, optim.param_groups, by_name=is_named_optimizer)
        if load_directly:
            optim.load_state_dict(loadable)
        return loadable

    @staticmethod
    def full_optim_state_dict(
        model: nn.Module,
        optim: Optimizer,
        optim_input: Any = None,
        rank0_only: bool = True,
        group: Group = None,
    ) -> State:
        return _whole(model, own_optimizer_state(model, optim), torch.device("cpu"), rank0_only, group)

    @staticmethod
    def sharded_optim_state_dict(model: nn.Module, optim: Optimizer, group: Group = None) -> State:
        return _sharded(model, own_optimizer_state(model, optim), torch.device("cpu"))

    @staticmethod
    def shard_full_optim_state_dict(
        full_optim_state_dict: State,
        model: nn.Module,
        optim_input: Any = None,
        optim: Optimizer | None = None,
    ) -> State:
        return _loadable(model, full_optim_state_dict, _groups(model, optim_input, optim))

    @staticmethod
    def flatten_sharded_optim_state_dict(
        sharded_optim_state_dict: State, model: nn.Module, optim: Optimizer
    ) -> State:
        return _loadable(model, sharded_optim_state_dict, optim.param_groups)

    @staticmethod
    def scatter_full_optim_state_dict(
        full_optim_state_dict: State | None,
        model: nn.Module,
        optim_input: Any = None,
        optim: Optimizer | None = None,
        group: Group = None,
    ) -> State:
        """Only the first rank need pass the state. Collective."""
        return _loadable(
            model, _from_first_rank(full_optim_state_dict, group), _groups(model, optim_input, optim)
        )

    @staticmethod
    def rekey_optim_state_dict(
        optim_state_dict: State,
        optim_state_key_type: options.OptimStateKeyType,
        model: nn.Module,
        optim_input: Any = None,
        optim: Optimizer | None = None,
    ) -> State:
        """Between the names of a saved state and the positions that an unsharded model's optimizer uses."""
        names = [name for group in _names(model, _groups(model, optim_input, optim)) for name in group]
        to_names = optim_state_key_type is options.OptimStateKeyType.PARAM_NAME
        keys: dict[Any, Any] = dict(enumerate(names)) if to_names else {n: i for i, n in enumerate(names)}
        groups = [
            {**copy.deepcopy(group), "params": sorted(keys.get(key, key) for key in group["params"])}
            for group in optim_state_dict["param_groups"]
        ]
        return {
            "state": {keys.get(key, key): v for key, v in optim_state_dict["state"].items()},
            "param_groups": groups,
        }


def _split(state: Mapping[str, Any]) -> tuple[State, State]:
    """An optimizer may keep values for the whole model beside each parameter's dict. Returns them apart."""
    common = {key: value for key, value in state["state"].items() if not isinstance(value, Mapping)}
    return {**state, "state": {k: v for k, v in state["state"].items() if k not in common}}, common


def _whole(model: nn.Module, own: State, device: torch.device, rank0_only: bool, group: Group) -> State:
    state = whole_optimizer_state(model, own)
    if rank0_only and dist.get_rank(group) != 0:
        return {}
    for entries in state["state"].values():
        entries.update(
            {key: v.to(device) for key, v in entries.items() if key != "step" and torch.is_tensor(v)}
        )
    return state


def _sharded(model: nn.Module, own: State, device: torch.device) -> State:
    params = named_parameters(model)
    for name, entries in own["state"].items():
        shard = find_shard(params[name])
        for key, value in entries.items():
            if shard is not None and is_sharded(key, value, shard):
                entries[key] = as_dtensor(shard, shard.unwrap(value).to(device, copy=True))
            else:
                entries[key] = copy.deepcopy(value)
    return own


def _from_first_rank(state: State | None, group: Group) -> State:
    box: list[Any] = [state]
    dist.broadcast_object_list(box, group=group, group_src=0)
    if box[0] is None:
        raise ValueError("Rank 0 must pass in the full optimizer state dict")
    return box[0]


def _groups(model: nn.Module, optim_input: Iterable[Any] | None, optim: Optimizer | None) -> list[State]:
    """The parameter groups of the optimizer, or of one that would be built from `optim_input`."""
    if optim is not None:
        return optim.param_groups
    items: list[Any] = list(model.parameters() if optim_input is None else optim_input)
    return items if items and isinstance(items[0], dict) else [{"params": items}]


def _names(model: nn.Module, groups: list[State]) -> list[list[str]]:
    names = {param: name for name, param in named_parameters(model).items()}
    return [[names[param] for param in group["params"]] for group in groups]


def _loadable(
    model: nn.Module, state: Mapping[str, Any], groups: list[State], by_name: bool = False
) -> State:
    if "state" not in state:
        raise ValueError('The optimizer state must have the key "state"')
    saved_groups = state.get("param_groups")
    if saved_groups is not None and len(groups) != len(saved_groups):
        raise ValueError(
            "The saved state has another number of parameter groups. Pass the optimizer as `optim`."
        )
    members = _names(model, groups)
    names = [name for group in members for name in group]
    keys: dict[str, Any] = {name: name if by_name else index for index, name in enumerate(names)}
    pieces = optimizer_pieces(model, {"state": {n: v for n, v in state["state"].items() if n in keys}})
    loadable: State = {"state": {keys[name]: entries for name, entries in pieces.items()}}
    loadable["state"].update(copy.deepcopy(_split(state)[1]))
    if saved_groups is not None:
        loadable["param_groups"] = [
            {**copy.deepcopy(saved), "params": [keys[name] for name in group]}
            for saved, group in zip(saved_groups, members, strict=True)
        ]
    return loadable
