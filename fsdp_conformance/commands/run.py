"""`fsdp-conformance run`: pytest, pointed at the installed suites, on one machine or under `torchrun`."""

import os
from collections.abc import Sequence
from contextlib import closing

from fsdp_conformance.ranks.node import LocalNode, Node


def run_suites(arguments: Sequence[str]) -> int:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return _run_here(arguments)
    if os.environ["LOCAL_RANK"] != "0":
        return 0  # one process serves all of a node's devices
    if os.environ["GROUP_WORLD_SIZE"] == "1":
        return _run_here(arguments)
    from fsdp_conformance.ranks.cluster.launch import take_part

    return take_part(lambda nodes: _run_on_nodes(arguments, nodes))


def _run_here(arguments: Sequence[str]) -> int:
    with closing(LocalNode()) as node:
        from fsdp_conformance.session.nodes import HeadStart

        return _run_pytest(arguments, HeadStart(node))


def _run_on_nodes(arguments: Sequence[str], nodes: list[Node]) -> int:
    from fsdp_conformance.session.nodes import Cluster

    return _run_pytest(arguments, Cluster(nodes))


def _run_pytest(arguments: Sequence[str], *plugins: object) -> int:
    import pytest

    return int(pytest.main(["-p", "fsdp_conformance.plugin", "--fsdp-installed", *arguments], list(plugins)))
