"""Prepares a rank and a model for Accelerate, which `Trainer` uses as well."""

from functools import cache
from typing import Any

from torch import nn

from fsdp_conformance.adapters.bundled.cuda_only import CudaOnlyAdapter
from fsdp_conformance.adapters.plan import Plan
from fsdp_conformance.spec.errors import HarnessError


class HuggingFaceAdapter(CudaOnlyAdapter):
    default_group_needs_cpu_backend = True  # as Accelerate would make it, for offload and full states


def forget_earlier_accelerators() -> None:
    """Accelerate keeps its settings in singletons, and each case is a program of its own."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def check_distributed(accelerator: Any, plan: Plan) -> None:
    """Where it does not know the device, Accelerate trains alone and unsharded, and says nothing."""
    found = accelerator.distributed_type.value, accelerator.num_processes
    if found != ("FSDP", plan.mesh.size()):
        raise HarnessError(
            f"Accelerate runs as {found[0]} on {found[1]} process(es), not as FSDP on {plan.mesh.size()}. "
            f"It has not recognised the device {plan.device.type}."
        )


def name_unit_classes(plan: Plan) -> list[str]:
    """It takes units by the name of their class, so each gets a class that no other module has."""
    bases = list(dict.fromkeys(map(type, plan.units)))  # Two may have the same name.
    for unit in plan.units:
        unit.__class__ = _unit_class(type(unit), bases.index(type(unit)))  # type: ignore[arg-type]
    return sorted({type(unit).__name__ for unit in plan.units})


@cache
def _unit_class(base: type[nn.Module], number: int) -> type[nn.Module]:
    return type(f"{base.__name__}Unit{number}", (base,), {})
