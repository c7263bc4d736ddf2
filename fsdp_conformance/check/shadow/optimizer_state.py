"""FSDP1's functions on optimizer state. With unsharded parameters, they only change keys and devices."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

from fsdp_conformance.check.shadow import unit as units
from fsdp_conformance.check.shadow.saved_tensors import for_loading, for_saving, saved_name

State = dict[str, Any]


def parameters_in_order(model: nn.Module, optimizer: Any, optim_input: Iterable[Any] | None) -> list[Tensor]:
    """An optimizer's state dict numbers them so. `optim_input` is what the optimizer was made from."""
    if optim_input is None:
        optim_input = model.parameters() if optimizer is None else optimizer.param_groups
    return [p for each in optim_input for p in (each["params"] if isinstance(each, dict) else [each])]


def _rekeyed(state: State, key_for: Callable[[Any], Any], *, sort: bool) -> State:
    result = state | {"state": {key_for(key): dict(each) for key, each in state["state"].items()}}
    if "param_groups" in state:
        result["param_groups"] = copy.deepcopy(state["param_groups"])
        for group in result["param_groups"]:
            keys = list(dict.fromkeys(map(key_for, group["params"])))
            group["params"] = sorted(keys) if sort else keys
    return result


def _by_name(state: State, model: nn.Module, ordered: list[Tensor], *, sort: bool) -> State:
    names: dict[Tensor, str] = {parameter: saved_name(name) for name, parameter in model.named_parameters()}
    return _rekeyed(
        state, lambda key: saved_name(key) if isinstance(key, str) else names[ordered[key]], sort=sort
    )


def _parameters_by_name(model: nn.Module) -> dict[str, Tensor]:
    return {saved_name(name): each for name, each in model.named_parameters(remove_duplicate=False)}


def _by_number(state: State, model: nn.Module, ordered: list[Tensor]) -> State:
    parameters, numbers = _parameters_by_name(model), {each: number for number, each in enumerate(ordered)}
    # A checkpoint may also hold the state of another optimizer's parameters.
    own = {name: each for name, each in state["state"].items() if parameters.get(name) in numbers}
    return _rekeyed(state | {"state": own}, lambda name: numbers[parameters[name]], sort=True)


def rekey(state: State, key_type: Any, model: nn.Module, ordered: list[Tensor]) -> State:
    wants_names = key_type is fsdp.OptimStateKeyType.PARAM_NAME
    if all(isinstance(key, str) == wants_names for key in state["state"]):
        return state
    return _by_name(state, model, ordered, sort=True) if wants_names else _by_number(state, model, ordered)


def export(
    state: State,
    model: nn.Module,
    ordered: list[Tensor],
    config: Any,
    *,
    group: dist.ProcessGroup | None = None,
    mesh: DeviceMesh | None = None,
) -> State:
    """An optimizer's own state dict, as FSDP1 saves it under `config`."""
    is_full = isinstance(config, fsdp.FullOptimStateDictConfig)

    def saved(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        device = torch.device("cpu") if config.offload_to_cpu else value.device
        return for_saving(value, device, is_full=is_full, mesh=mesh if value.ndim else None)

    result = _by_name(state, model, ordered, sort=False)
    for values in result["state"].values():
        values.update({key: saved(value) for key, value in values.items()})
    return {} if is_full and config.rank0_only and dist.get_rank(group) else result


def from_first_rank(state: State | None, group: dist.ProcessGroup | None) -> State:
    shared = [None if dist.get_rank(group) else units.move(state, torch.device("cpu"))]
    dist.broadcast_object_list(shared, group=group, group_src=0)
    return shared[0]  # type: ignore[return-value]


def to_load(state: State, model: nn.Module, ordered: list[Tensor] | None, device: torch.device) -> State:
    """Saved state, as the optimizer takes it. An optimizer that goes by names has no order."""
    parameters = _parameters_by_name(model)

    def loaded(value: Any, parameter: Tensor) -> Any:
        value = for_loading(value, parameter, device)
        return value.detach().clone() if isinstance(value, Tensor) else value

    values = {
        name: {key: loaded(value, parameters[name]) for key, value in each.items()}
        for name, each in state["state"].items()
        if name in parameters
    }
    if ordered is not None:
        return _by_number(state | {"state": values}, model, ordered)
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    return _rekeyed(state | {"state": values}, lambda name: names[parameters[name]], sort=True)
