"""Hands the session the nodes that were started before it."""

import pytest

from fsdp_conformance.ranks.node import LocalNode, Node

_NODES = pytest.StashKey[list[Node]]()
_HEAD_START = pytest.StashKey[LocalNode]()


class Cluster:
    """The nodes that a launcher has connected."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes

    def pytest_configure(self, config: pytest.Config) -> None:
        if config.getoption("dist", "no") != "no":
            raise pytest.UsageError("pytest-xdist cannot divide a run on several nodes. Leave out -n.")
        config.stash[_NODES] = self._nodes


class HeadStart:
    """A fork server that has been importing torch since before pytest started."""

    def __init__(self, node: LocalNode) -> None:
        self._node = node

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[_HEAD_START] = self._node


def given_nodes(config: pytest.Config) -> list[Node] | None:
    early = config.stash.get(_HEAD_START, None)
    return [early] if early is not None and early.is_current else config.stash.get(_NODES, None)
