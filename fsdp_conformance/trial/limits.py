"""Fits a case's setup to the limits that an adapter declares."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.oracle.optimizers import MOMENTUM_SGD, UNDECAYED_SGD, NamedParameters, OptimizerRecipe
from fsdp_conformance.oracle.workload import Workload
from fsdp_conformance.spec.errors import Unsupported
from fsdp_conformance.spec.limits import Limit
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.setup import Setup, Units


def within_limits(rank: Rank, setup: Setup) -> Setup:
    """A case that chose no precision runs in the engine's. The oracle follows, and so does the tolerance."""
    if Limit.FOREACH_STEPS_ONLY in rank.adapter.limits and setup.optimizer is MOMENTUM_SGD:
        setup = replace(setup, optimizer=UNDECAYED_SGD)
    if Limit.HALF_PRECISION_ONLY not in rank.adapter.limits:
        return setup
    if setup.precision.param is None and not (setup.cast or setup.unit_precision):
        dtype = torch.bfloat16 if torch.bfloat16 in rank.adapter.dtypes else torch.float16
        return replace(setup, precision=replace(setup.precision, param=dtype))
    if any((each.param or setup.cast or torch.float32).itemsize > 2 for each in setup.precisions):
        raise _ruled_out(rank, Limit.HALF_PRECISION_ONLY)
    return setup


def model_within_limits(rank: Rank, setup: Setup, workload: Workload) -> Setup:
    """Of the units that a model suggests, the outermost are kept. Those that a case chose are its subject."""
    has_batch_norm = any(
        isinstance(each, nn.modules.batchnorm._BatchNorm) for each in workload.model.modules()
    )
    if Limit.HALF_PRECISION_ONLY in rank.adapter.limits and has_batch_norm and not setup.precision.buffer:
        # PyTorch's batch norm takes no 16-bit weights with 32-bit statistics.
        raise _ruled_out(rank, Limit.HALF_PRECISION_ONLY)
    names = setup.unit_names(workload)
    if Limit.NO_NESTED_UNITS not in rank.adapter.limits or (outermost := _outermost(names)) == list(names):
        return setup
    if setup.units is not Units.NESTED:
        raise _ruled_out(rank, Limit.NO_NESTED_UNITS)
    return replace(setup, units=outermost)


def optimizer_within_limits(adapter: Adapter, recipe: OptimizerRecipe) -> OptimizerRecipe:
    """Only the engine's optimizer changes. The oracle's gives the same update either way."""

    def with_foreach(named: NamedParameters) -> torch.optim.Optimizer:
        optimizer = recipe(named)
        for options in (optimizer.defaults, *optimizer.param_groups):
            if "foreach" in options and not options.get("fused"):
                options["foreach"] = True
        return optimizer

    return with_foreach if Limit.FOREACH_STEPS_ONLY in adapter.limits else recipe


def _outermost(names: Sequence[str]) -> list[str]:
    return [name for name in names if not any(name.startswith(f"{other}.") for other in names)]


def _ruled_out(rank: Rank, limit: Limit) -> Unsupported:
    rank.notes.features.add(limit.value)
    return Unsupported(f"the adapter declares the limit {limit}", [limit.value])
