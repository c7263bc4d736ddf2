"""Runs a hand-written scenario in a set-up that it did not ask for."""

from collections.abc import Mapping
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from fsdp_conformance.oracle.workload import ModelFactory, build
from fsdp_conformance.programs.program import Program
from fsdp_conformance.programs.setup import chosen_fields
from fsdp_conformance.spec.errors import NotRun

#: Between them, every mesh, precision and other setting that changes the path of a parameter or a gradient.
SETUPS = tuple(
    map(
        Program.parse,
        (
            "offload=on precision=bfloat16",
            "mesh=hybrid precision=reduce_wide reshard=never",
            "mesh=one offload=on reshard=never",
            "scaling=steady",
            "precision=reduce_narrow reshard=never",
        ),
    )
)
_MESH = {"replicas", "groups", "tensor_parallel", "context_parallel", "expert_parallel"}
_PRECISION = {"precision", "unit_precision", "raw_inputs", "loss_scale", "cast"}
#: factor -> the fields by which a scenario shows that it has decided on that
_DECIDED_BY = {
    "precision": _PRECISION,
    "scaling": _PRECISION,
    "offload": {"offload", "placement", "after_wrap", "loss_scale"},
    "reshard": {"reshard_after_forward"},
}


def overlaid(own: Mapping[str, Any], program: Program, model: ModelFactory) -> dict[str, Any]:
    """The fields of a `Setup`: the scenario's own, and the program's for what the scenario leaves open."""
    through = own.get("through")
    if own.get("compile") or (through is not None and through.keywords):
        raise NotRun("the scenario is bound to its own set-up")
    if program["mesh"] and _MESH & own.keys():
        raise NotRun("the scenario is bound to its own mesh")
    # In plain PyTorch its buffers must have its weights' dtype, and a synchronised one is bound to its world.
    if any(isinstance(module, _BatchNorm) for module in build(model, seed=0).model.modules()):
        if program["mesh"]:
            raise NotRun("a scenario with a batch norm is bound to its own mesh")
        program = program.keeping(c.name for c in program if c.factor not in ("precision", "scaling"))
    left_open = [c.name for c in program if _DECIDED_BY.get(c.factor, set()).isdisjoint(own)]
    return chosen_fields(program.keeping(left_open)) | dict(own)
