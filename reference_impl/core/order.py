"""Refuse ranks that have taken different paths through the model.

Collectives are paired by their order alone. If the ranks run different units they hang, or, when the
sizes happen to match, silently mix unrelated weights. So before each collective they compare a
checksum of what they are about to do.
"""

import zlib
from contextlib import nullcontext

import torch

from .streams import SideStream
from .topology import Topology


class RankDivergenceError(RuntimeError):
    """Raised on every rank when the ranks are not about to run the same collective."""


def confirm_order(action: str, topology: Topology, stream: SideStream) -> None:
    """On the host, if the groups have a backend for it.

    Otherwise on `stream`, an idle one. NCCL then runs it after the group's earlier collectives, which
    wait for computation, so the host can no longer run ahead of the device.
    """
    if topology.size == 1:
        return
    checksum = zlib.crc32(action.encode())
    on_host = topology.reaches_hosts
    with nullcontext() if on_host else stream.current():
        # The maximum of x and of -x gives both extremes in one collective.
        device = "cpu" if on_host else topology.device
        extremes = torch.tensor([checksum, -checksum], dtype=torch.int64, device=device)
        highest, negated_lowest = topology.all_max(extremes).tolist()
    if highest != -negated_lowest:
        raise RankDivergenceError(
            f"The ranks have diverged: this one is about to {action}, and another is not. Every rank "
            "must run the same units in the same order, with the same parameters frozen. Put branches "
            "that differ between ranks inside one unit."
        )
