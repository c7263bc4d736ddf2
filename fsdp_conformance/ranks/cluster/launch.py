"""One node's part in a run under `torchrun`: node 0 runs pytest, and the others lend it their ranks."""

import signal
import sys
from collections.abc import Callable
from contextlib import closing

import torch.distributed as dist

from fsdp_conformance.ranks.cluster.relay import relay
from fsdp_conformance.ranks.cluster.rendezvous import Rendezvous
from fsdp_conformance.ranks.messages import Farewell
from fsdp_conformance.ranks.node import LocalNode, Node
from fsdp_conformance.sandbox.kernel import die_with_parent
from fsdp_conformance.spec.errors import SetupError

_BROKEN_SETUP = 2


def take_part(run: Callable[[list[Node]], int]) -> int:
    """Every node returns the status that `run` returns on node 0, so all launchers end alike."""
    die_with_parent(signal.SIGTERM)
    try:
        rendezvous = Rendezvous.from_torchrun()
    except (dist.DistError, OSError) as error:
        raise SetupError(f"Cannot reach torchrun's store: {error}. Try torchrun's --local-addr.") from None
    return _lead(rendezvous, run) if rendezvous.index == 0 else _follow(rendezvous)


def _lead(rendezvous: Rendezvous, run: Callable[[list[Node]], int]) -> int:
    address, others = rendezvous.gather()
    status = _BROKEN_SETUP
    try:
        with closing(LocalNode(address, "node 0")) as own:
            status = run([own, *others])
    finally:
        for node in others:
            node.dismiss(Farewell(status))
    return status


def _follow(rendezvous: Rendezvous) -> int:
    # The runner's connection closes first, so that it never takes this node's end for a rank's crash.
    with closing(LocalNode(rendezvous.address)) as server, closing(rendezvous.join()) as runner:
        print(f"fsdp-conformance: joined {runner.name}, which shows and writes the results", file=sys.stderr)
        return relay(runner, server).status
