"""From the mesh arguments of `fully_shard` to the split of each parameter."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..core.annotations import Annotation, is_annotated
from ..core.dtensors import Distribution, distribution_over, shard_placement
from ..core.layout import Layout
from ..core.releases import SHARDS_ANY_DIMENSION_UNEVENLY
from ..core.shard import Split
from ..core.topology import Topology, indexed

Names = str | tuple[str, ...] | None


def _as_tuple(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


@dataclass
class DataParallelMeshDims:
    """Which dimensions are FSDP's, of a mesh on which all parameters are DTensors already."""

    shard: Names = None
    replicate: Names = None

    def __post_init__(self) -> None:
        if self.shard is None and self.replicate is None:
            raise ValueError("At least one of shard or replicate must be set in DataParallelMeshDims")

    @property
    def shard_names(self) -> tuple[str, ...]:
        return _as_tuple(self.shard)

    @property
    def replicate_names(self) -> tuple[str, ...]:
        return _as_tuple(self.replicate)


@dataclass
class FSDPMeshInfo:
    """A mesh as `fully_shard` takes it. The dimensions follow from that, and are named as in PyTorch."""

    mesh: DeviceMesh
    shard_mesh_dim: int = 0
    replicate_mesh_dim: int | None = None

    def __post_init__(self) -> None:
        if self.shard_mesh_dim != self.mesh.ndim - 1:
            raise ValueError(
                "FSDP shards along the last dimension of a mesh. Pass a submesh that ends with it."
            )


class HSDPMeshInfo(FSDPMeshInfo):
    pass


@dataclass
class ShardPlacementResult:
    """What `shard_placement_fn` returns for a parameter that is sharded over a mesh of its own."""

    placement: Shard | None
    mesh_info: FSDPMeshInfo


class Splitter:
    """Splits the parameters of one unit."""

    def __init__(
        self,
        mesh: DeviceMesh,
        dims: DataParallelMeshDims | None,
        choose: Callable[[nn.Parameter], Any] | None,
    ) -> None:
        self._whole_mesh, self._dims, self._choose = mesh, dims, choose
        self._mesh = mesh if dims is None else _data_parallel_mesh(mesh, dims)
        self.topology = Topology.of_mesh(self._mesh)
        if dims is not None and not dims.shard_names:
            self.topology = Topology(indexed(torch.device(mesh.device_type)), None, self._mesh.get_group())

    def __call__(self, param: nn.Parameter) -> Split:
        split = self._split(param)
        if split.layout.is_ragged and not SHARDS_ANY_DIMENSION_UNEVENLY:
            raise NotImplementedError(
                f"Before torch 2.16, FSDP does not support uneven sharding on dim {split.layout.dim}: "
                f"{split.layout.local_shape} over {split.layout.topology.shard_size} ranks. Use dim 0."
            )
        return split

    def _split(self, param: nn.Parameter) -> Split:
        choice: Any = None if self._choose is None else self._choose(param)
        mesh, topology = self._mesh, self.topology
        if isinstance(choice, ShardPlacementResult):
            choice, mesh = choice.placement, choice.mesh_info.mesh
            topology = Topology.of_mesh(mesh)
        dim = _dimension(choice, param)
        if is_annotated(param):
            return self._by_annotation(param, dim)
        if self._dims is not None:
            return self._within_whole_mesh(param, dim, self._dims)
        layout = Layout(param, topology, dim)
        return Split(layout, distribution_over(mesh, dim, param.shape, layout.earlier_splits), mesh)

    def _by_annotation(self, param: nn.Parameter, dim: int | None) -> Split:
        if (dims := self._dims) is None:
            raise ValueError("spmd_types parameters require a named mesh and dp_mesh_dims. Pass both.")
        annotation = Annotation.of(param, self._whole_mesh, (*dims.shard_names, *dims.replicate_names))
        split = self._within_whole_mesh(annotation.value(param.detach()), dim, dims)
        return replace(split, annotation=annotation)

    def _within_whole_mesh(self, param: torch.Tensor, dim: int | None, dims: DataParallelMeshDims) -> Split:
        mesh, names = self._whole_mesh, self._whole_mesh.mesh_dim_names or ()
        if not isinstance(param, DTensor) or param.device_mesh != mesh:
            raise ValueError(
                "When dp_mesh_dims is provided, all parameters must be DTensors on the same mesh passed to "
                "fully_shard. Distribute the module first."
            )
        axes = [names.index(name) for name in (*dims.shard_names, *dims.replicate_names)]
        for axis in axes:
            if param.placements[axis] != Replicate():
                kind = "shard" if names[axis] in dims.shard_names else "replicate"
                raise ValueError(
                    f"Expected Replicate() on DP {kind} dim {names[axis]!r}, not {param.placements[axis]}"
                )
        distribution = Distribution(mesh, param.placements, param.shape)
        if len(dims.shard_names) > 1:
            others = [(mesh[name], [param.placements[i]]) for i, name in enumerate(names) if i not in axes]
            distribution = distribution_over(self._mesh, dim, param.shape, others)
        elif dims.shard_names:
            placements = list(param.placements)
            later = [(placements[axis], mesh.size(axis)) for axis in range(axes[0] + 1, mesh.ndim)]
            placements[axes[0]] = shard_placement(dim, later)
            distribution = replace(distribution, placements=tuple(placements))
        return Split(Layout(param, self.topology, dim, axes), distribution, self._mesh)


def _dimension(placement: object, param: nn.Parameter) -> int | None:
    if placement is None:
        return 0 if param.dim() else None
    if not isinstance(placement, Shard):
        raise ValueError(f"Invalid shard_placement_fn result: {placement}. Return a Shard, or None.")
    if not -param.dim() <= placement.dim < param.dim():
        raise AssertionError(f"Shard dim {placement.dim} is invalid for {param.dim()}D tensor: {param.shape}")
    return placement.dim % param.dim()


def _data_parallel_mesh(mesh: DeviceMesh, dims: DataParallelMeshDims) -> DeviceMesh:
    if mesh.mesh_dim_names is None:
        raise ValueError("mesh must have mesh_dim_names when dp_mesh_dims is provided")
    for name in (*dims.shard_names, *dims.replicate_names):
        if name not in mesh.mesh_dim_names:
            raise ValueError(f"Mesh dim name {name!r} not found in mesh.mesh_dim_names {mesh.mesh_dim_names}")
    parts = [
        mesh[names] if len(names) == 1 else mesh[names]._flatten("_".join(names))
        for names in (dims.replicate_names, dims.shard_names)
        if names
    ]
    return parts[0] if len(parts) == 1 else DeviceMesh._concatenate(parts)
