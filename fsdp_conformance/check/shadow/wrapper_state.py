"""The static methods of FSDP1 that save and load. Each has the name and the parameters of its original."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed import fsdp

from fsdp_conformance.check.shadow import optimizer_state
from fsdp_conformance.check.shadow.optimizer_state import State, parameters_in_order
from fsdp_conformance.check.shadow.wrapper_unit import WrapperUnit

_DEFAULT_CONFIGS = {
    fsdp.StateDictType.FULL_STATE_DICT: (fsdp.FullStateDictConfig, fsdp.FullOptimStateDictConfig),
    fsdp.StateDictType.SHARDED_STATE_DICT: (fsdp.ShardedStateDictConfig, fsdp.ShardedOptimStateDictConfig),
    fsdp.StateDictType.LOCAL_STATE_DICT: (fsdp.LocalStateDictConfig, fsdp.LocalOptimStateDictConfig),
}


def _units_in(model: nn.Module) -> list[WrapperUnit]:
    found = (vars(module).get("_unit") for module in model.modules())
    return [unit for unit in found if isinstance(unit, WrapperUnit)]


def get_state_dict_type(module: nn.Module) -> Any:
    return next((unit.settings for unit in _units_in(module)), None)


def set_state_dict_type(
    module: nn.Module, state_dict_type: Any, state_dict_config: Any, optim_state_dict_config: Any
) -> Any:
    before = get_state_dict_type(module) or fsdp.StateDictSettings(None, None, None)  # type: ignore[arg-type]
    for_model, for_optimizer = _DEFAULT_CONFIGS[state_dict_type]
    for unit in _units_in(module):
        unit.settings = fsdp.StateDictSettings(
            state_dict_type, state_dict_config or for_model(), optim_state_dict_config or for_optimizer()
        )
    return before


@contextmanager
def state_dict_type(
    module: nn.Module, state_dict_type: Any, state_dict_config: Any, optim_state_dict_config: Any
) -> Iterator[None]:
    before = set_state_dict_type(module, state_dict_type, state_dict_config, optim_state_dict_config)
    yield  # FSDP1 keeps the new type after an exception too
    for unit in _units_in(module):
        unit.settings = before


def optim_state_dict(model: nn.Module, optim: Any, optim_state_dict: State | None, group: Any) -> State:
    unit, ordered = _units_in(model)[0], parameters_in_order(model, optim, None)
    state = optim.state_dict() if optim_state_dict is None else optim_state_dict
    config = unit.settings.optim_state_dict_config
    return optimizer_state.export(state, model, ordered, config, group=group, mesh=unit.mesh)


def full_optim_state_dict(
    model: nn.Module, optim: Any, optim_input: Any, rank0_only: bool, group: Any
) -> State:
    ordered = parameters_in_order(model, optim, optim_input)
    config = fsdp.FullOptimStateDictConfig(rank0_only=rank0_only)
    return optimizer_state.export(optim.state_dict(), model, ordered, config, group=group)


def sharded_optim_state_dict(model: nn.Module, optim: Any) -> State:
    ordered, config = parameters_in_order(model, optim, None), fsdp.ShardedOptimStateDictConfig()
    return optimizer_state.export(optim.state_dict(), model, ordered, config, mesh=_units_in(model)[0].mesh)


def optim_state_dict_to_load(
    model: nn.Module,
    optim: Any,
    optim_state_dict: State,
    is_named_optimizer: bool,
    load_directly: bool,
    group: Any,
) -> State:
    unit = _units_in(model)[0]
    if getattr(unit.settings.optim_state_dict_config, "rank0_only", False):
        optim_state_dict = optimizer_state.from_first_rank(optim_state_dict, group)
    ordered = None if is_named_optimizer else parameters_in_order(model, optim, None)
    state = optimizer_state.to_load(optim_state_dict, model, ordered, unit.device)
    if load_directly:
        optim.load_state_dict(state)
    return state


def shard_full_optim_state_dict(
    full_optim_state_dict: State, model: nn.Module, optim_input: Any, optim: Any
) -> State:
    ordered = parameters_in_order(model, optim, optim_input)
    return optimizer_state.to_load(full_optim_state_dict, model, ordered, _units_in(model)[0].device)


def scatter_full_optim_state_dict(
    full_optim_state_dict: State | None, model: nn.Module, optim_input: Any, optim: Any, group: Any
) -> State:
    state = optimizer_state.from_first_rank(full_optim_state_dict, group)
    return shard_full_optim_state_dict(state, model, optim_input, optim)


def flatten_sharded_optim_state_dict(sharded_optim_state_dict: State, model: nn.Module, optim: Any) -> State:
    return shard_full_optim_state_dict(sharded_optim_state_dict, model, None, optim)


def rekey_optim_state_dict(
    optim_state_dict: State, optim_state_key_type: Any, model: nn.Module, optim_input: Any, optim: Any
) -> State:
    ordered = parameters_in_order(model, optim, optim_input)
    return optimizer_state.rekey(optim_state_dict, optim_state_key_type, model, ordered)
