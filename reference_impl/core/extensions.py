"""Tensor subclasses that choose what is gathered for them, such as float8 data and its scale.

The protocol is PyTorch's. `fsdp_pre_all_gather` turns a shard into the tensors to send, and
`fsdp_post_all_gather` turns what has arrived into the parameter to compute with.
"""

import inspect
from typing import Any

import torch
from torch import nn

from .full import FullParameter
from .gather import Band, empty_grid
from .shard import ShardedParameter
from .topology import Topology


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
            arguments += [layout.local_shape, stride, self.shard.owner(), self.shard.config.precision]
        inputs, self._metadata = local.fsdp_pre_all_gather(*arguments)
        if local.numel() < layout.padded_numel and any(t.numel() != layout.padded_numel for t in inputs):
            raise AssertionError(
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
        layout = self.shard.layout
        return [
            layout.by_rank(grid) if grid.shape[1] == layout.padded_numel else grid for grid in self._grids
        ]

    def finish(self) -> None:
        local: Any = self.shard.local
        with torch.inference_mode(False), torch.no_grad():
            pairs = zip(self._grids, self._shapes, strict=True)
            outputs = tuple(grid.data.view(-1, *shape[1:]) for grid, shape in pairs)
            if self._has_arrived:
                with torch.autograd._unsafe_preserve_version_counter(self.param):
                    local.fsdp_post_all_gather(outputs, self._metadata, self.dtype, out=self.param)
                return
            whole, inner_tensors = local.fsdp_post_all_gather(outputs, self._metadata, self.dtype)
            for tensor in inner_tensors:
                self._own(tensor)
            shape = self.shard.layout.local_shape
            self._become(whole.as_strided(shape, torch.empty(shape, device="meta").stride(), 0))
        self._has_arrived = True

    def keep_slice(self, neighbours: Topology) -> None:
        raise NotImplementedError("All-gather extensions need a bool or None as reshard_after_forward")
