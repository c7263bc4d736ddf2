"""Notices a write to a rank's shards without calling the implementation, which may no longer be usable."""

import torch

from fsdp_conformance.adapters.interface import Sharded
from fsdp_conformance.observe.memory import local_piece
from fsdp_conformance.oracle.comparison import raw_bytes


class ShardWatch:
    """Remembers the memory that the optimizer's parameters have now, and its bits."""

    def __init__(self, sharded: Sharded) -> None:
        groups = sharded.optimizer.param_groups if hasattr(sharded, "optimizer") else []
        with torch.no_grad():
            pieces = [local_piece(parameter).detach() for group in groups for parameter in group["params"]]
        self._bits = [(piece, raw_bytes(piece)) for piece in pieces if _has_memory(piece)]

    def saw_a_write(self) -> bool:
        return any(
            _has_memory(piece) and not torch.equal(raw_bytes(piece), bits) for piece, bits in self._bits
        )


def _has_memory(piece: torch.Tensor) -> bool:
    return (
        type(piece) is torch.Tensor
        and not piece.is_meta
        and piece.untyped_storage().nbytes() >= piece.nbytes > 0
    )
