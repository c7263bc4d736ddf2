"""A program's checkpoint: saved in the chosen way, and checked for all that a load must bring back."""

from collections.abc import Callable

import torch
from torch import Tensor

from fsdp_conformance.observe.memory import local_piece
from fsdp_conformance.programs.drop_in import save_by_state_dict
from fsdp_conformance.programs.loop import held_parameters
from fsdp_conformance.programs.program import Program
from fsdp_conformance.spec.errors import Mismatch
from fsdp_conformance.trial.checkpoints import Checkpoint, Format
from fsdp_conformance.trial.trial import Trial

Restore = Callable[[Trial], None]
Describe = Callable[[torch.optim.Optimizer], dict[str, object]]
_FORMATS = {
    "full": Format.FULL,
    "local": Format.LOCAL,
    "optimizer": Format.FULL_WITH_OPTIMIZER,
    "optimizer_frozen": Format.FULL_WITH_OPTIMIZER,
    "sharded": Format.SHARDED,
    "background": Format.BACKGROUND,
}


def save(program: Program, trial: Trial) -> Restore:
    way = program["checkpoint"]
    if not way:
        return lambda _: None
    load = Checkpoint.of(trial, _FORMATS[way]).restore if way in _FORMATS else _by_state_dict(program, trial)
    describe = _parameters if way in ("full", "local") else _parameters_and_optimizer
    saved = describe(trial.sharded.optimizer)

    def restore(target: Trial) -> None:
        # These loads are handed all that was saved; the others fill in the keys that the optimizer has.
        # Through an API, `optimizer` would only repeat `dcp_full`, whose pairs depend on whose engine it is.
        if way in ("dcp_full", "dcp_broadcast") or (way.startswith("optimizer") and not target.setup.through):
            forget_what_a_new_one_lacks(target.sharded.optimizer)
        load(target)
        check_loaded(saved, describe, target.sharded.optimizer, target.rank.index)

    return restore


def check_loaded(
    saved: dict[str, object], describe: Describe, optimizer: torch.optim.Optimizer, rank: int
) -> None:
    loaded = describe(optimizer)
    if (what := first_change(saved, loaded)) is None:
        return
    if what not in loaded:
        raise Mismatch(f"the load has lost {what}, on rank {rank}")
    raise Mismatch(f"after the load, {what} is {loaded[what]}, but {saved[what]} was saved")


def first_change(saved: dict[str, object], loaded: dict[str, object]) -> str | None:
    return next((what for what, value in saved.items() if what not in loaded or loaded[what] != value), None)


def forget_what_a_new_one_lacks(optimizer: torch.optim.Optimizer) -> None:
    """Its scheduler is built after the load, and no step would make a state for what is frozen."""
    for group in optimizer.param_groups:
        group.pop("initial_lr", None)
        for parameter in (parameter for parameter in group["params"] if not parameter.requires_grad):
            optimizer.state.pop(parameter, None)


def _by_state_dict(program: Program, trial: Trial) -> Restore:
    load, state = save_by_state_dict(program, trial), trial.state()
    trial.check_weights(state)
    optimizers = [oracle.optimizer_state() for oracle in trial.oracles]

    def restore(target: Trial) -> None:
        with target.loading(state):
            load(target)
        for oracle, saved in zip(target.oracles, optimizers, strict=True):
            oracle.load_optimizer_state(saved)

    return restore


def _parameters(optimizer: torch.optim.Optimizer) -> dict[str, object]:
    return {
        f"parameter {number}": f"{_described(parameter)} with requires_grad={parameter.requires_grad}"
        for number, parameter in enumerate(held_parameters(optimizer))
    }


def _parameters_and_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, object]:
    """Without the values of the state, whose padding may change. The next step compares those."""
    found = _parameters(optimizer)
    for number, group in enumerate(optimizer.param_groups):
        for key in group.keys() - {"params", "param_names"}:
            value = tuple(group[key]) if isinstance(group[key], list) else group[key]
            found[f"the optimizer's {key} in group {number}"] = value
    for number, parameter in enumerate(held_parameters(optimizer)):
        frozen = "" if parameter.requires_grad else "frozen "
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and local_piece(parameter).numel():
                # Where a statistic of rows or columns lies is left to DTensor, and changes no result.
                kind = (
                    _described(value)
                    if value.shape == parameter.shape
                    else f"{value.dtype} {tuple(value.shape)}"
                )
                shown = float(local_piece(value)) if key == "step" else kind
                # No step would show that a frozen parameter's state was made anew.
                is_blank = frozen and not local_piece(value).any()
                found[f"the optimizer's {key} for {frozen}parameter {number}"] = "zero" if is_blank else shown
    return found


def _described(tensor: Tensor) -> str:
    placements = "".join(f" {placement}" for placement in getattr(tensor, "placements", ()))
    return f"{tensor.dtype} {tuple(tensor.shape)}{placements} on {local_piece(tensor).device.type}"
