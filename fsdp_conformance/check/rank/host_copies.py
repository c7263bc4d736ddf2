"""Reads tensors for the check, without a wait that would hide one of the script's races."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fsdp_conformance.check.journal import Fingerprint
from fsdp_conformance.observe.memory import local_piece

_GLIMPSED = 128


def read(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, flat, in new host memory."""
    return _settled(tensor).to("cpu", copy=True).reshape(-1)


def read_at(tensor: Tensor, positions: Tensor) -> Tensor:
    """As `read(tensor)[positions]`, without a copy of the rest."""
    return _settled(tensor).reshape(-1)[positions].cpu()


def _settled(tensor: Tensor) -> Tensor:
    local = local_piece(tensor).detach()
    if hasattr(local, "wait"):  # the result of a functional collective
        local = local.wait()
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type == "sim" and not local.is_meta:
        local = torch.ops.sim.cpu_alias(local, "the check")  # its kernels have all run
    elif accelerator is not None and torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return local


def has_values(tensor: Tensor) -> bool:
    local = local_piece(tensor)
    is_plain = type(local) in (Tensor, nn.Parameter) and local.layout is torch.strided
    return is_plain and not local.is_meta and (not local.numel() or local.untyped_storage().nbytes() > 0)


def digest(flat: Tensor) -> str:
    return hashlib.blake2b(flat.contiguous().view(torch.uint8).numpy().data, digest_size=12).hexdigest()


def fingerprint(arguments: Any) -> Fingerprint:
    sums = []
    for tensor in _tensors_in(arguments):
        flat = read(tensor)
        values = (torch.view_as_real(flat).flatten() if flat.is_complex() else flat).double()
        values = values.nan_to_num(0, 1, -1)
        weights = torch.arange(len(values), dtype=torch.float64, device="cpu").remainder(97)
        sums.append((len(values), float(values.abs().sum()), float(values.abs().dot(weights))))
    return tuple(sums)


def glimpse(arguments: Any) -> tuple[float, ...]:
    floating = (each for each in _tensors_in(arguments) if each.is_floating_point() and not each.is_nested)
    if (largest := max(floating, key=Tensor.numel, default=None)) is None:
        return ()
    flat = read(largest)
    return tuple(flat[:: max(1, len(flat) // _GLIMPSED)][:_GLIMPSED].float().tolist())


def shapes_in(arguments: Any) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in _tensors_in(arguments) if not each.is_nested]


def _tensors_in(arguments: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(arguments):
        # A dataclass or a tokenizer's batch is a leaf to PyTorch.
        members = [leaf] if isinstance(leaf, Tensor) else tree_leaves(getattr(leaf, "__dict__", {}))
        for member in members:
            if isinstance(member, Tensor) and member.layout is torch.strided and not member.is_meta:
                yield member
