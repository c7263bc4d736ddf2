"""For implementations that put a wrapper module in the place of each unit."""

from collections.abc import Callable

from torch import nn

from fsdp_conformance.adapters.plan import Plan


def wrap_by_hand(model: nn.Module, plan: Plan, wrap: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """Replace each unit by `wrap(unit)`, wherever the model holds it, and return the wrapped root."""
    places = [(parent, key, child) for parent in model.modules() for key, child in parent._modules.items()]
    for unit in plan.units:
        wrapped = wrap(unit)
        for parent, key, child in places:
            if child is unit:
                setattr(parent, key, wrapped)
    return wrap(model)
