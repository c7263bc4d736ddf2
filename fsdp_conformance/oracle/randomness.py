"""Turns off a model's dropout, whose masks differ between devices and dtypes and so from the oracle's."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fsdp_conformance.imports.user_code import as_setup_error
from fsdp_conformance.oracle.batch import Batch
from fsdp_conformance.oracle.workload import ModelFactory, Workload, as_workload
from fsdp_conformance.spec.errors import SetupError


def without_randomness(factory: ModelFactory) -> Callable[[], Workload]:
    """Each module that draws random numbers runs in evaluation mode. Its children do not."""

    def steady() -> Workload:
        with as_setup_error("Building the model and running it unsharded"):  # No engine is to blame.
            workload = as_workload(factory())
            names = _modules_that_draw(workload)
        for module in map(workload.model.get_submodule, names):
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward in evaluation mode
                module.dropout = 0.0
            else:
                module.register_forward_pre_hook(_stop_training)
        if names and (stubborn := _modules_that_draw(workload)):
            raise SetupError(
                f"The model draws random numbers even in evaluation mode, in {stubborn[0] or 'its root'}, so "
                "no two runs can be compared. Draw them in the workload's `inputs` and pass them in."
            )
        return workload

    return steady


def _stop_training(module: nn.Module, _: Any) -> None:
    module.training = False


def _modules_that_draw(workload: Workload) -> list[str]:
    """Runs a copy on one batch, and charges each change of the generator to the innermost running module."""
    model = copy.deepcopy(workload.model)
    running: list[str] = []
    found: dict[str, None] = {}
    batch, state = Batch.draw(workload.inputs, 0), torch.get_rng_state()

    def settle() -> None:
        nonlocal state
        before, state = state, torch.get_rng_state()
        if running and not torch.equal(before, state):
            found[running[-1]] = None

    def leave(*_: Any) -> None:
        settle()
        running.pop()

    for name, module in model.named_modules():

        def enter(*_: Any, name: str = name) -> None:
            settle()
            running.append(name)

        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave)
    with torch.no_grad():
        model(*batch.args, **batch.kwargs)
    return list(found)
