"""Hands the nodes that a launcher has connected to the session."""

import pytest

from fsdp_conformance.ranks.node import Node

NODES = pytest.StashKey[list[Node]]()


class Cluster:
    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes

    def pytest_configure(self, config: pytest.Config) -> None:
        if config.getoption("dist", "no") != "no":
            raise pytest.UsageError("pytest-xdist cannot divide a run on several nodes. Leave out -n.")
        config.stash[NODES] = self._nodes
