"""Receives the nodes' messages, and hands each to the team of the worker that sent it."""

import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

from fsdp_conformance.ranks.messages import FromWorker
from fsdp_conformance.ranks.node import Node


class Inbox:
    def __init__(self, nodes: list[Node]) -> None:
        self._nodes: dict[Any, Node] = {node.connection: node for node in nodes}
        #: By worker number.
        self.recipients: dict[int, Callable[[FromWorker], None]] = {}
        #: Seconds spent listening. Time limits go by it, so no rank is late while a debugger holds pytest.
        self.clock = 0.0

    def deliver(self, timeout: float) -> None:
        started = time.monotonic()
        while ready := wait(list(self._nodes), timeout):
            timeout = 0
            for connection in ready:
                received = self._nodes[connection].receive()
                now = time.monotonic()
                self.clock, started = self.clock + now - started, now
                if isinstance(received, FromWorker) and received.worker in self.recipients:
                    self.recipients[received.worker](received)
        self.clock += time.monotonic() - started
        for node in self._nodes.values():
            node.check_alive()
