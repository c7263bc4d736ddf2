"""The two ends of a connection between the runner and another machine's fork server."""

import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from fsdp_conformance.ranks.cluster import link
from fsdp_conformance.ranks.messages import Farewell, Heartbeat, ServerLost
from fsdp_conformance.ranks.node import Node, NodeLost

_HEARTBEAT_SECONDS = 1.0


class RemoteNode(Node):
    """The runner's end."""

    def __init__(self, connection: Connection, name: str, host: str) -> None:
        super().__init__(connection, name, host)
        self._last_heard = time.monotonic()

    def receive(self) -> object:
        message = super().receive()
        self._last_heard = time.monotonic()
        if isinstance(message, ServerLost):
            raise NodeLost(f"Lost {self.name}. {message.account}")
        return message

    def check_alive(self) -> None:
        if time.monotonic() - self._last_heard > link.SILENCE_SECONDS and not self.connection.poll():
            raise NodeLost(f"Lost {self.name}: it has not responded for {link.SILENCE_SECONDS} s.")

    def dismiss(self, farewell: Farewell) -> None:
        with suppress(NodeLost):
            self.send(farewell)
            # Closing with heartbeats unread would reset the connection, and could drop the farewell.
            deadline = time.monotonic() + 2 * _HEARTBEAT_SECONDS
            while self.connection.poll(_HEARTBEAT_SECONDS) and time.monotonic() < deadline:
                self.receive()
        self.close()


def relay(runner: Node, server: Node) -> Farewell:
    """The other end: passes messages both ways until the run is over."""
    sources = [runner.connection, server.connection]
    last_beat = 0.0
    while True:
        ready = wait(sources, _HEARTBEAT_SECONDS)
        order = runner.receive() if runner.connection in ready else None
        if isinstance(order, Farewell):
            return order
        try:
            if order is not None:
                server.send(order)
            answer = server.receive() if server.connection in ready else None
        except NodeLost as lost:
            answer, sources = ServerLost(str(lost)), [runner.connection]
        if answer is not None:
            runner.send(answer)
        if time.monotonic() - last_beat >= _HEARTBEAT_SECONDS:
            runner.send(Heartbeat())
            last_beat = time.monotonic()
