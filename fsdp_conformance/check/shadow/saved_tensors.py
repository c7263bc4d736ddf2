"""Turns the shadow's tensors into those of FSDP1's state dicts, and back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

_WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def saved_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPERS)


def for_saving(tensor: Tensor, device: torch.device, *, is_full: bool, mesh: DeviceMesh | None) -> Tensor:
    """A copy. Where FSDP1 gives a shard, this is the full tensor, which makes the same checkpoint."""
    copy = tensor.detach().clone()
    if isinstance(copy, DTensor):
        copy = copy.full_tensor() if is_full else copy
    elif mesh is not None and not is_full:
        copy = DTensor.from_local(copy, mesh, [Replicate()] * mesh.ndim, run_check=False)
    return copy.to(device)


def for_loading(value: Any, parameter: Tensor, device: torch.device) -> Any:
    """`value`, which may be a shard from a checkpoint, laid out like `parameter`."""
    if isinstance(value, ShardedTensor):
        value = _put_together(value, device)
    elif isinstance(value, DTensor):
        on_device: Any = value.to(device)  # an offloaded shard cannot be gathered
        value = on_device.full_tensor()
    if isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.shape == parameter.shape:
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value


def _put_together(value: ShardedTensor, device: torch.device) -> Tensor:
    full = torch.zeros(value.size(), dtype=value.dtype, device=device)
    for shard in value.local_shards():
        spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        full[tuple(slice(start, start + size) for start, size in spans)] = shard.tensor.detach().to(device)
    dist.all_reduce(full, group=value._process_group)
    return full
