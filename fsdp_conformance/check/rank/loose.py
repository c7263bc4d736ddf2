"""Names the parameters that an optimizer holds and no sharded model does, such as a separate head."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.rank.models import Models, live_modules, plain_name


def name_loose(held: Iterable[Tensor], models: Models) -> dict[str, Tensor]:
    """By the script's variable for them where there is one. Every rank and every run finds the same names."""
    inside = {id(parameter) for root in models.roots().values() for parameter in root.parameters()}
    loose = [
        parameter for parameter in held if id(parameter) not in inside and not isinstance(parameter, DTensor)
    ]
    if not loose:
        return {}
    taken = {plain_name(p, name) for p, root in models.roots().items() for name, _ in root.named_parameters()}
    known, named = _known_names(), {}
    for number, parameter in enumerate(loose, 1):
        name = known.get(id(parameter), f"the optimizer's parameter {number}")
        named[f"{name} (outside the model)" if name in taken or name in named else name] = parameter
    return named


def _known_names() -> dict[int, str]:
    owners: list[tuple[str, object]] = []
    for frame in lines.script_frames():
        variables = {**frame.f_globals, **frame.f_locals}
        owners += [*variables.items(), *getattr(variables.get("self"), "__dict__", {}).items()]
    modules = sorted(live_modules(), key=lambda module: -len(list(module.modules())))
    names: dict[int, str] = {}
    for variable, owner in (*owners, *((type(module).__name__, module) for module in modules)):
        if issubclass(type(owner), nn.Module):
            for name, parameter in owner.named_parameters():  # type: ignore[attr-defined]
                names.setdefault(id(parameter), plain_name(variable, name))
        elif issubclass(type(owner), Tensor):
            names.setdefault(id(owner), variable)
    return names
