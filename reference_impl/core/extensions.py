"""Tensor subclasses that choose what is gathered for them, such as float8 data and its scale.

The protocol is PyTorch's. `fsdp_pre_all_gather` turns a shard into the tensors to send, and
`fsdp_post_all_gather` turns what has arrived into the parameter to compute with.
"""

import inspect
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from .full import FullParameter
from .gather import Band, empty_grid
from .releases import UNPADDED_ERROR
from .shard import ShardedParameter
from .topology import Topology


@dataclass(eq=False)
class AllGatherInput:
    """A tensor to send, whose copies from all ranks are joined along `dim` whatever the shard's own."""

    tensor: torch.Tensor
    dim: int = field(kw_only=True)


def is_extended(shard: ShardedParameter) -> bool:
    before, after = (hasattr(shard.local, name) for name in ("fsdp_pre_all_gather", "fsdp_post_all_gather"))
    if before != after:
        raise AssertionError(
            f"Both fsdp_pre_all_gather and fsdp_post_all_gather should be defined on {type(shard.local)}"
        )
    return before and shard.distribution is not None


class ExtendedParameter(FullParameter):
    def _create(self) -> None:
        self.param = nn.Parameter(torch.empty(0), requires_grad=False)  # Until the first gather arrives.
        self._grids: list[torch.Tensor] = []
        self._has_arrived = False

    @torch.no_grad()
    def bands(self, data: torch.Tensor, topology: Topology) -> list[Band]:
        layout = self.shard.layout
        local: Any = data.to(topology.device)
        mesh: Any = self.shard.mesh
        arguments = [mesh if mesh.ndim == 1 else mesh[mesh.mesh_dim_names[-1]]]
        if len(inspect.signature(local.fsdp_pre_all_gather).parameters) > 1:
            stride = torch.empty(layout.local_shape, device="meta").stride()
            arguments += [layout.local_shape, stride, self.shard.owner(), self._policy()]
        given, self._metadata = local.fsdp_pre_all_gather(*arguments)
        # PyTorch's own `AllGatherInput` will do too.
        self._dims = [None if isinstance(each, torch.Tensor) else each.dim for each in given]
        inputs = [each if isinstance(each, torch.Tensor) else torch.atleast_1d(each.tensor) for each in given]
        plain = [each for each in given if isinstance(each, torch.Tensor)]
        if local.numel() < layout.padded_numel and any(t.numel() != layout.padded_numel for t in plain):
            raise UNPADDED_ERROR(
                "When a parameter is unevenly sharded by FSDP, fsdp_pre_all_gather must return all-gather "
                f"inputs with the padded sharded size of {layout.padded_numel} elements"
            )
        self._shapes = [tensor.shape for tensor in inputs]
        bands = [Band(tensor, tensor.numel(), tensor.dtype, topology) for tensor in inputs]
        if not self._grids:
            with torch.inference_mode(False):
                self._grids = [empty_grid(band) for band in bands]
            for grid in self._grids:
                self._own(grid)
            self.free()
        return bands

    def allocate(self) -> list[torch.Tensor]:
        self._restore_storages()
        return list(map(self._by_rank, self._grids, self._shapes, self._dims))

    def _policy(self) -> object:
        policy = self.shard.config.precision
        if policy.param_dtype_override_fn is None:
            return policy
        return replace(policy, param_dtype=self.dtype, param_dtype_override_fn=None)

    def _by_rank(self, grid: torch.Tensor, shape: torch.Size, dim: int | None) -> torch.Tensor:
        if dim is not None:
            return grid.view(math.prod(shape[:dim]), len(grid), math.prod(shape[dim:])).transpose(0, 1)
        layout = self.shard.layout
        return layout.by_rank(grid) if grid.shape[1] == layout.padded_numel else grid

    def finish(self) -> None:
        local: Any = self.shard.local
        self._convert(local)
        if getattr(local, "fsdp_should_release_all_gather_outputs_after_post_all_gather", bool)():
            for grid in self._grids:
                grid.untyped_storage().resize_(0)

    def _convert(self, local: Any) -> None:
        with torch.inference_mode(False), torch.no_grad():
            outputs = tuple(map(_joined, self._grids, self._shapes, self._dims))
            if self._has_arrived:
                with torch.autograd._unsafe_preserve_version_counter(self.param):
                    local.fsdp_post_all_gather(outputs, self._metadata, self.dtype, out=self.param)
                return
            whole, inner_tensors = local.fsdp_post_all_gather(outputs, self._metadata, self.dtype)
            for tensor in inner_tensors:
                self._own(tensor)
            shape = self.shard.layout.local_shape
            if self.shard.layout.is_ragged and whole.numel() != shape.numel():
                raise ValueError(
                    f"fsdp_post_all_gather must drop the padding in each row, and return {shape}"
                )
            self._become(whole.as_strided(shape, torch.empty(shape, device="meta").stride(), 0))
        self._has_arrived = True

    def keep_slice(self, neighbours: Topology) -> None:
        raise NotImplementedError("All-gather extensions need a bool or None as reshard_after_forward")


def _joined(grid: torch.Tensor, shape: torch.Size, dim: int | None) -> torch.Tensor:
    sizes = list(shape) or [1]
    sizes[dim or 0] *= len(grid)
    return grid.data.view(sizes)
