"""FSDP in one file: the idea, with no overlap, no mixed precision and no checkpoints. Read this first.

Each rank keeps one piece of every parameter, and its optimizer sees only those. A unit's parameters are
made whole for its forward and dropped after it. Backward gathers them again, and sends each rank the mean
gradient of its piece.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass
class Piece:
    """This rank's part of one parameter, which is flattened, padded and cut into equal parts."""

    values: nn.Parameter
    shape: torch.Size
    group: dist.ProcessGroup

    @classmethod
    def of(cls, parameter: nn.Parameter, group: dist.ProcessGroup) -> "Piece":
        own = _cut(parameter.detach(), group.size())[group.rank()].clone()
        return cls(nn.Parameter(own, parameter.requires_grad), parameter.shape, group)

    def gather(self) -> Tensor:
        rows = self.values.new_empty(self.group.size(), len(self.values))
        dist.all_gather(list(rows), self.values.detach(), group=self.group)
        return rows.flatten()[: self.shape.numel()].view(self.shape)

    def reduce(self, gradient: Tensor) -> Tensor:
        total = torch.empty_like(self.values)
        dist.reduce_scatter(total, list(_cut(gradient, self.group.size())), group=self.group)
        return total / self.group.size()


def _cut(tensor: Tensor, parts: int) -> Tensor:
    length = math.ceil(tensor.numel() / parts)
    return nn.functional.pad(tensor.flatten(), (0, parts * length - tensor.numel())).view(parts, length)


class _MakeWhole(torch.autograd.Function):
    """An all-gather, whose derivative is a reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, piece: Piece) -> Tensor:
        ctx.piece = piece
        return piece.gather()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.piece.reduce(gradients[0]), None


def fully_shard(unit: nn.Module, group: dist.ProcessGroup) -> None:
    """Shard the parameters that no inner unit has taken. Call it on the innermost units first."""
    pieces: dict[nn.Parameter, Piece] = {}
    places: list[tuple[Any, str, Piece]] = []
    for owner in unit.modules():
        for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if hasattr(parameter, "piece"):
                continue
            if parameter not in pieces:
                if hasattr(parameter, "is_taken"):
                    raise ValueError(f"{name} is shared between two units. Put both of its users in one.")
                pieces[parameter] = Piece.of(parameter, group)
                vars(parameter)["is_taken"] = True
                vars(pieces[parameter].values)["piece"] = pieces[parameter]
            setattr(owner, name, pieces[parameter].values)
            places.append((owner, name, pieces[parameter]))
    unit.forward = _with_whole_parameters(unit.forward, places)  # type: ignore[method-assign]


def _with_whole_parameters(forward: Callable[..., Any], places: list[tuple[Any, str, Piece]]) -> Any:
    def sharded_forward(*args: Any, **kwargs: Any) -> Any:
        by_memory: dict[int, Piece] = {}
        for owner, name, piece in places:
            owner._parameters[name] = whole = _MakeWhole.apply(piece.values, piece)
            by_memory[whole.untyped_storage().data_ptr()] = piece

        def pack(tensor: Tensor) -> Any:
            """Autograd would keep each whole parameter until backward. Keep the way to get it instead."""
            piece = by_memory.get(tensor.untyped_storage().data_ptr()) if tensor.numel() else None
            return (
                (piece, tensor.shape, tensor.stride(), tensor.storage_offset()) if piece else tensor.detach()
            )

        def unpack(packed: Any) -> Tensor:
            return packed if isinstance(packed, Tensor) else packed[0].gather().as_strided(*packed[1:])

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                return forward(*args, **kwargs)
        finally:
            for owner, name, piece in places:
                owner._parameters[name] = piece.values

    return sharded_forward


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: value.piece.gather() if hasattr(value, "piece") else value for name, value in state.items()}
