"""A conformance suite and harness for fully sharded data parallel (FSDP) implementations.

Names load on first use, because pytest imports this package in every run and torch is slow to import.

PYTEST_DONT_REWRITE: `fsdp-conformance run` imports this file before pytest starts, which would warn of that.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsdp_conformance.adapters.fsdp1 import FSDP1Adapter
    from fsdp_conformance.adapters.fsdp2 import FSDP2Adapter
    from fsdp_conformance.adapters.interface import Adapter, RankContext, Sharded
    from fsdp_conformance.adapters.plan import Clip, OptimizerFactory, Placement, Plan, Precision, Wrapping
    from fsdp_conformance.case import FSDPTest, FSDPTestMultiThread
    from fsdp_conformance.devices.hooks import DeviceHooks
    from fsdp_conformance.errors import Mismatch, NotRun, Unsupported
    from fsdp_conformance.observe.operators import record_operators
    from fsdp_conformance.oracle.batch import PerRank
    from fsdp_conformance.oracle.optimizers import ADAMW, MOMENTUM_SGD, PLAIN_SGD, UNIT_SGD, recipe
    from fsdp_conformance.oracle.randomness import without_randomness
    from fsdp_conformance.oracle.workload import Model, ModelFactory, Workload, floats, tokens
    from fsdp_conformance.ranks.marks import (
        allow_time,
        conforms,
        fake_world,
        fresh_process,
        grid,
        needs_devices,
        needs_extra,
        needs_features,
    )
    from fsdp_conformance.ranks.messages import Collective
    from fsdp_conformance.spec.clause import Clause, Level
    from fsdp_conformance.spec.features import BEHAVIOURS, Feature
    from fsdp_conformance.spec.verdicts import Verdict
    from fsdp_conformance.trial.checkpoints import Checkpoint, Format, check_optimizer_state
    from fsdp_conformance.trial.drive import Drive
    from fsdp_conformance.trial.lightning import LightningTrial
    from fsdp_conformance.trial.setup import Setup, Units
    from fsdp_conformance.trial.trial import Trial

_HOMES = {
    "adapters.interface": ("Adapter", "RankContext", "Sharded"),
    "adapters.plan": ("Clip", "OptimizerFactory", "Placement", "Plan", "Precision", "Wrapping"),
    "adapters.fsdp1": ("FSDP1Adapter",),
    "adapters.fsdp2": ("FSDP2Adapter",),
    "case": ("FSDPTest", "FSDPTestMultiThread"),
    "devices.hooks": ("DeviceHooks",),
    "errors": ("Mismatch", "NotRun", "Unsupported"),
    "observe.operators": ("record_operators",),
    "oracle.batch": ("PerRank",),
    "oracle.optimizers": ("ADAMW", "MOMENTUM_SGD", "PLAIN_SGD", "UNIT_SGD", "recipe"),
    "oracle.randomness": ("without_randomness",),
    "oracle.workload": ("Model", "ModelFactory", "Workload", "floats", "tokens"),
    "ranks.marks": (
        "allow_time",
        "conforms",
        "fake_world",
        "fresh_process",
        "grid",
        "needs_devices",
        "needs_extra",
        "needs_features",
    ),
    "ranks.messages": ("Collective",),
    "spec.clause": ("Clause", "Level"),
    "spec.features": ("BEHAVIOURS", "Feature"),
    "spec.verdicts": ("Verdict",),
    "trial.checkpoints": ("Checkpoint", "Format", "check_optimizer_state"),
    "trial.drive": ("Drive",),
    "trial.lightning": ("LightningTrial",),
    "trial.setup": ("Setup", "Units"),
    "trial.trial": ("Trial",),
}

__all__ = [
    "ADAMW",
    "BEHAVIOURS",
    "MOMENTUM_SGD",
    "PLAIN_SGD",
    "UNIT_SGD",
    "Adapter",
    "Checkpoint",
    "Clause",
    "Clip",
    "Collective",
    "DeviceHooks",
    "Drive",
    "FSDP1Adapter",
    "FSDP2Adapter",
    "FSDPTest",
    "FSDPTestMultiThread",
    "Feature",
    "Format",
    "Level",
    "LightningTrial",
    "Mismatch",
    "Model",
    "ModelFactory",
    "NotRun",
    "OptimizerFactory",
    "PerRank",
    "Placement",
    "Plan",
    "Precision",
    "RankContext",
    "Setup",
    "Sharded",
    "Trial",
    "Units",
    "Unsupported",
    "Verdict",
    "Workload",
    "Wrapping",
    "allow_time",
    "check_optimizer_state",
    "conforms",
    "fake_world",
    "floats",
    "fresh_process",
    "grid",
    "needs_devices",
    "needs_extra",
    "needs_features",
    "recipe",
    "record_operators",
    "tokens",
    "without_randomness",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
