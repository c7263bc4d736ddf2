"""Lets each rank's oracles compute only that rank's batch, and get the other gradients from their ranks."""

from collections.abc import Sequence

import torch
from torch import nn

from fsdp_conformance.oracle.plain import Gradients
from fsdp_conformance.trial.job import Mode
from fsdp_conformance.trial.layout import Layout
from fsdp_conformance.trial.rank import Rank

#: Sending more takes longer than computing it.
_MOST_ELEMENTS = 100_000


def can_share(rank: Rank, layout: Layout, model: nn.Module) -> bool:
    """Each rank has buffers of its own, and a rank that has refused would leave the others waiting."""
    parameters = list(model.parameters())
    pays = len(layout.feeds) > 2 and sum(map(torch.numel, parameters)) <= _MOST_ELEMENTS
    is_plain = not [*model.buffers()] and not any(map(torch.is_complex, parameters))
    return pays and is_plain and rank.config.mode is Mode.PROCESS and not rank.job.trigger


def of_all_places(rank: Rank, layout: Layout, own: Sequence[Gradients]) -> list[list[Gradients]]:
    """For each oracle's gradients on this rank, those of every data-parallel rank."""
    everyone = rank.exchange([_packed(gradients) for gradients in own])
    return [
        [
            own[oracle] if place == layout.place else _unpacked(*everyone[feed][oracle])
            for place, feed in enumerate(layout.feeds)
        ]
        for oracle in range(len(own))
    ]


def _packed(gradients: Gradients) -> tuple[list[tuple[str, torch.Size, torch.dtype]], bytes]:
    """As one float64 block, which holds every dtype exactly. Pickling each tensor would be slow."""
    dense = [gradient.detach().to_dense().flatten() for gradient in gradients.values()]
    block = torch.cat(dense).cpu().double() if dense else torch.empty(0)
    return [
        (name, gradient.shape, gradient.dtype) for name, gradient in gradients.items()
    ], block.numpy().tobytes()


def _unpacked(kinds: list[tuple[str, torch.Size, torch.dtype]], block: bytes) -> Gradients:
    values = torch.frombuffer(bytearray(block), dtype=torch.float64) if block else torch.empty(0)
    pieces = values.split([shape.numel() for _, shape, _ in kinds])
    return {
        name: piece.view(shape).to(dtype) for (name, shape, dtype), piece in zip(kinds, pieces, strict=True)
    }
