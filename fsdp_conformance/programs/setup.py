"""The `Setup` that a program asks for."""

import math
from functools import partial
from typing import Any

import torch

from fsdp_conformance.adapters.plan import Placement
from fsdp_conformance.oracle.optimizers import (
    ADAFACTOR,
    ADAMW,
    MOMENTUM_SGD,
    PLAIN_SGD,
    NamedParameters,
    recipe,
)
from fsdp_conformance.oracle.policies import Clip, Precision
from fsdp_conformance.programs.drop_in import drop_in, replace_parameters
from fsdp_conformance.programs.model import PARTS, has_aside, prepare
from fsdp_conformance.programs.program import Program
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.setup import Setup, Units

BF16 = torch.bfloat16
_PARTS = [f"parts.{index}" for index in range(PARTS)]
_MIDDLE_IN_FLOAT32 = {"parts.1": Precision(torch.float32), "parts.2": Precision(BF16)}
_ADAMW = {"lr": 0.02, "eps": 0.25, "weight_decay": 0.1}


def _in_groups(named: NamedParameters) -> torch.optim.Optimizer:
    biases, others = ([p for name, p in named if name.endswith("bias") == wanted] for wanted in (True, False))
    groups: Any = [{"params": others}, {"params": biases, "lr": 0.01, "weight_decay": 0.0}]
    return torch.optim.SGD(groups, lr=0.03, momentum=0.8, weight_decay=0.05, foreach=False)


#: choice -> fields of `Setup`
_FIELDS: dict[str, dict[str, Any]] = {
    "mesh=hybrid": {"replicas": 2},
    "mesh=replicas": {"replicas": 2},
    "mesh=subgroups": {"groups": ((0, 2), (1, 3))},
    "mesh=tensor": {"tensor_parallel": 2},
    "mesh=sequence": {"tensor_parallel": 2},
    "mesh=experts": {"expert_parallel": 2},
    "mesh=context": {"context_parallel": 2},
    "units=root": {"units": Units.ROOT},
    "units=every": {"units": Units.EVERY_MODULE},
    "units=nested": {"units": [*_PARTS, *(f"{part}.inner" for part in _PARTS)]},
    "units=inner": {"units": [f"{part}.{name}" for part in _PARTS for name in ("mix", "inner")]},
    "units=ends": {"units": ["stem", *_PARTS, "head"]},
    "reshard=never": {"reshard_after_forward": False},
    "precision=bfloat16": {"precision": Precision(BF16)},
    "precision=reduce_wide": {"precision": Precision(BF16, torch.float32)},
    "precision=reduce_narrow": {"precision": Precision(reduce=BF16)},
    "precision=per_unit": {"precision": Precision(BF16), "unit_precision": _MIDDLE_IN_FLOAT32},
    "precision=raw_inputs": {"precision": Precision(BF16), "raw_inputs": True},
    "precision=output": {"precision": Precision(BF16, output=torch.float32)},
    "precision=buffers": {"precision": Precision(BF16, buffer=BF16)},
    "scaling=steady": {"precision": Precision(torch.float16), "loss_scale": 64.0},
    "scaling=overflow": {"precision": Precision(torch.float16), "loss_scale": 64.0},
    "offload=on": {"offload": True},
    "start=host": {"placement": Placement.HOST},
    "start=meta": {"placement": Placement.META},
    "start=moved": {"placement": Placement.MOVED_AFTER},
    "start=broadcast": {"broadcast": True},
    "start=meta_broadcast": {"placement": Placement.META, "broadcast": True},
    "optimizer=adamw": {"optimizer": ADAMW},
    "optimizer=foreach": {"optimizer": recipe(torch.optim.AdamW, foreach=True, **_ADAMW)},
    "optimizer=fused": {"optimizer": recipe(torch.optim.AdamW, fused=True, **_ADAMW)},
    "optimizer=adafactor": {"optimizer": ADAFACTOR},
    "optimizer=groups": {"optimizer": _in_groups},
    "clip=two": {"clip": Clip(0.5)},
    "clip=one": {"clip": Clip(8.0, 1.0)},
    "clip=infinity": {"clip": Clip(0.1, math.inf)},
    "frozen=unit": {"frozen": ("parts.1",)},
    "frozen=biases": {"frozen": tuple(f"{part}.inner.up.bias" for part in _PARTS)},
    "frozen=stem": {"frozen": ("stem",)},
    "frozen=most": {"frozen": ("stem", "parts.0", "parts.1.mix", "parts.1.norm", "parts.2", "head")},
    "frozen=base": {
        "frozen": (
            "stem",
            "head",
            *(f"{part}.{name}" for part in _PARTS for name in ("mix", "norm", "inner")),
        )
    },
    "refreeze=unfreeze": {"frozen": ("parts.1",)},
    "passes=method": {"forward_methods": ("other_method",)},
}


def chosen_fields(program: Program) -> dict[str, Any]:
    chosen = [fields for name, fields in _FIELDS.items() if name in program.spelled_out]
    merged = {key: value for fields in chosen for key, value in fields.items()}
    frozen = tuple(name for fields in chosen for name in fields.get("frozen", ()))
    return merged | ({"frozen": frozen} if frozen else {})


def setup_for(program: Program, rank: Rank) -> Setup:
    leaves_some_out = program["unused"] or program["route"] == "skipping" or program["reduction"] == "unused"
    # Momentum would have the gradient's dtype, which plain PyTorch's `load_state_dict` does not keep.
    is_stateless = leaves_some_out or program["dtype"] == "wide_gradients"
    fields: dict[str, Any] = {"optimizer": PLAIN_SGD if is_stateless else MOMENTUM_SGD}
    fields |= chosen_fields(program)
    if has_aside(program) and isinstance(fields.get("units"), list):
        fields["units"] = [*fields["units"], "asides.0"]
    if program["edit"] in ("replace", "assign"):
        fields["after_wrap"] = partial(replace_parameters, program)
    return Setup(**fields, prepare=partial(prepare, program), through=drop_in(program, rank))
