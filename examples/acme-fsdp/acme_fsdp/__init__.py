"""Stands in for a vendor's fork of FSDP2: PyTorch's API, and one function of its own."""

from torch import nn
from torch.distributed.fsdp import *  # noqa: F403
from torch.distributed.tensor import DTensor


def local_numel(model: nn.Module) -> int:
    """How many of the model's parameter elements this rank holds."""
    return sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in model.parameters())
