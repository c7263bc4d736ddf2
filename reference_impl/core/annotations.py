"""Plain parameters whose place on a mesh is given by the optional package `spmd_types`."""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor


def _package() -> Any:
    """Nothing can be annotated unless the user has imported it."""
    return sys.modules.get("spmd_types")


def is_annotated(param: torch.Tensor) -> bool:
    spmd = _package()
    return spmd is not None and not isinstance(param, DTensor) and spmd.has_local_type(param)


def unchecked() -> AbstractContextManager[Any]:
    """The engine's own tensors have no types."""
    return nullcontext() if (spmd := _package()) is None else spmd.no_typecheck()


@dataclass(frozen=True)
class Annotation:
    """
    Args:
        types: One for each dimension of `mesh`, in its order.
        omitted: The axes that the user left out, over which the parameter is replicated.
    """

    mesh: DeviceMesh
    types: tuple[Any, ...]
    omitted: tuple[Any, ...]

    @classmethod
    def of(cls, param: torch.Tensor, mesh: DeviceMesh, data_names: tuple[str, ...]) -> "Annotation":
        spmd = _package()
        given = dict(spmd.get_local_type(param))
        if (spec := spmd.get_partition_spec(param)) is not None:
            given |= spmd.types.partition_spec_to_shard_types(spec)
        types = []
        for name in mesh.mesh_dim_names or ():
            default = spmd.R if name in data_names or mesh[name].size() == 1 else None
            types.append(given.get(spmd.MeshAxis.of(mesh.get_group(name)), default))
            if types[-1] is None or (name in data_names and types[-1] is not spmd.R):
                due = "R" if name in data_names else "R, I or S(dim)"
                raise ValueError(f"Annotate the parameter with {due} on {name!r}, and not with {types[-1]}")
        omitted = tuple(axis for axis in spmd.current_mesh() or () if axis not in given)
        return cls(mesh, tuple(types), omitted)

    def value(self, local: torch.Tensor) -> DTensor:
        return self._distribute(local, self.types)

    def gradient(self, local: torch.Tensor) -> DTensor:
        return self._distribute(local, tuple(kind.backward_type() for kind in self.types))

    def _distribute(self, local: torch.Tensor, types: tuple[Any, ...]) -> DTensor:
        placements = [_package().spmd_type_to_dtensor_placement(kind) for kind in types]
        return DTensor.from_local(local, self.mesh, placements, run_check=False)

    def complete(self, param: torch.Tensor) -> None:
        """The types that the user gave are attributes, which a full parameter has inherited."""
        spmd = _package()
        if self.omitted:
            spmd.assert_type(param, dict.fromkeys(self.omitted, spmd.R))
