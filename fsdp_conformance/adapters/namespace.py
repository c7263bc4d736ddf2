"""An implementation's public names, wherever in its modules they live."""

import importlib
from collections.abc import Iterable
from importlib.util import find_spec
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch

from fsdp_conformance.spec.errors import LoudMismatch
from fsdp_conformance.spec.releases import Change

#: Names that PyTorch documents and `torch.distributed.fsdp` does not export, with their modules.
_UNEXPORTED = {
    **dict.fromkeys(
        ("ShardPlacementResult", "FSDPMeshInfo", "HSDPMeshInfo"),
        "torch.distributed.fsdp._fully_shard._fsdp_common",
    ),
    **dict.fromkeys(
        ("AllGatherInput", "reduce_scatter_input_fn_with_native_copy"), "torch.distributed.fsdp.experimental"
    ),
}


class Namespace:
    def __init__(self, modules: Iterable[str]) -> None:
        self._modules = [importlib.import_module(name) for name in modules]

    def __getattr__(self, name: str) -> Any:
        for module in self._modules:
            # `wrap` is both a function and the submodule that holds it.
            if hasattr(module, name) and not isinstance(getattr(module, name), ModuleType):
                return getattr(module, name)
        where = _UNEXPORTED.get(name)
        if where and find_spec(where) and hasattr(home := importlib.import_module(where), name):
            return getattr(home, name)
        raise LoudMismatch(
            f"the API has no {name!r} in {', '.join(module.__name__ for module in self._modules)}"
        )


def torch_has(name: str | Change) -> bool:
    """Whether the installed `torch.distributed.fsdp` has this name, `Class.attribute` or behaviour."""
    if isinstance(name, Change):
        return name.is_in(torch.__version__)
    try:
        attrgetter(name)(Namespace(["torch.distributed.fsdp"]))
    except (AttributeError, LoudMismatch):
        return False
    return True
