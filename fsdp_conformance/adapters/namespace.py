"""An implementation's public names, wherever in its modules they live."""

import importlib
from collections.abc import Iterable
from operator import attrgetter
from types import ModuleType
from typing import Any

from fsdp_conformance.spec.errors import LoudMismatch

#: PyTorch documents these for `shard_placement_fn`, and does not export them.
_UNEXPORTED = ("ShardPlacementResult", "FSDPMeshInfo", "HSDPMeshInfo")
_THEIR_HOME = "torch.distributed.fsdp._fully_shard._fsdp_common"


class Namespace:
    def __init__(self, modules: Iterable[str]) -> None:
        self._modules = [importlib.import_module(name) for name in modules]

    def __getattr__(self, name: str) -> Any:
        for module in self._modules:
            # `wrap` is both a function and the submodule that holds it.
            if hasattr(module, name) and not isinstance(getattr(module, name), ModuleType):
                return getattr(module, name)
        if name in _UNEXPORTED and hasattr(home := importlib.import_module(_THEIR_HOME), name):
            return getattr(home, name)
        raise LoudMismatch(
            f"the API has no {name!r} in {', '.join(module.__name__ for module in self._modules)}"
        )


def torch_has(name: str) -> bool:
    """Whether the installed `torch.distributed.fsdp` has this name, or this `Class.attribute`."""
    try:
        attrgetter(name)(Namespace(["torch.distributed.fsdp"]))
    except (AttributeError, LoudMismatch):
        return False
    return True
