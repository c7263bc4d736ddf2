"""How the nodes that `torchrun` started find each other, through its store."""

import json
import os
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import AuthenticationError
from typing import Any

import torch.distributed as dist

from fsdp_conformance.ranks.cluster import link
from fsdp_conformance.ranks.cluster.relay import RemoteNode
from fsdp_conformance.ranks.node import Node
from fsdp_conformance.spec.errors import SetupError

SECRET_VARIABLE = "FSDP_CONFORMANCE_SECRET"
#: For every node to import torch, perhaps from a slow shared disk.
_JOIN_SECONDS = 180


@dataclass(frozen=True)
class Rendezvous:
    store: dist.Store
    #: This node's number. Node 0 runs pytest.
    index: int
    size: int
    #: The address at which this node reaches the store.
    address: str
    #: Empty if the user set none. Node 0 then makes one up, and hands it out through the store.
    secret: str

    @classmethod
    def from_torchrun(cls) -> "Rendezvous":
        host, index = os.environ["MASTER_ADDR"], int(os.environ["GROUP_RANK"])
        store = dist.TCPStore(
            host,
            int(os.environ["MASTER_PORT"]),
            is_master=index == 0 and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True",
            timeout=timedelta(seconds=_JOIN_SECONDS),
            wait_for_workers=False,
        )
        return cls(
            dist.PrefixStore(f"fsdp-conformance/{os.getenv('TORCHELASTIC_RESTART_COUNT')}", store),
            index,
            int(os.environ["GROUP_WORLD_SIZE"]),
            link.address_towards(host),
            os.getenv(SECRET_VARIABLE, "").strip(),
        )

    def gather(self) -> tuple[str, list[RemoteNode]]:
        """On node 0: the address at which the others reach it, and the others."""
        cards = {index: self._read(index) for index in range(1, self.size)}
        # A machine often resolves its own name to loopback, so the others' addresses decide.
        farthest = min((card["address"] for card in cards.values()), key=link.is_loopback)
        address = link.address_towards(farthest)
        secret = self.secret or secrets.token_hex(32)
        with link.listen(address) as listener:
            port = listener.getsockname()[1]
            self._publish(address=address, port=port, secret="" if self.secret else secret)
            return address, self._admit(listener, secret, cards)

    def join(self) -> Node:
        """On any other node: the connection to node 0."""
        self._publish(address=self.address)
        first = self._read(0)
        try:
            secret = self.secret or first["secret"]
            connection = link.connect(first["address"], first["port"], secret.encode())
        except AuthenticationError:
            cause = f"it has another secret. Give {SECRET_VARIABLE} one value on all nodes."
        except (EOFError, OSError) as error:
            cause = f"it cannot reach {first['address']} port {first['port']} ({error}). Check the firewall."
        else:
            connection.send(self.index)
            return Node(connection, _name(0, first), first["address"])
        message = f"Node {self.index} ({socket.gethostname()}) could not join the run: {cause}"
        with suppress(dist.DistError):
            self.store.set("failure", message)
        raise SetupError(message)

    def _admit(self, listener: socket.socket, secret: str, cards: dict[int, Any]) -> list[RemoteNode]:
        nodes: dict[int, RemoteNode] = {}
        listener.settimeout(0.2)
        deadline = time.monotonic() + _JOIN_SECONDS
        while absent := sorted(cards.keys() - nodes.keys()):
            if self.store.check(["failure"]):
                raise SetupError(self.store.get("failure").decode())
            if time.monotonic() > deadline:
                raise SetupError(f"Lost {_name(absent[0], cards[absent[0]])}: it never connected.")
            with suppress(EOFError, OSError):
                if connection := link.accept(listener, secret.encode()):
                    index = connection.recv()
                    nodes[index] = RemoteNode(connection, _name(index, cards[index]), cards[index]["address"])
        return [nodes[index] for index in sorted(nodes)]

    def _publish(self, **card: object) -> None:
        self.store.set(str(self.index), json.dumps(card | {"host": socket.gethostname()}))

    def _read(self, index: int) -> Any:
        try:
            return json.loads(self.store.get(str(index)))
        except dist.DistError:
            raise SetupError(
                f"Node {index} did not join the run. Its own output says why; "
                "every node must run the same `fsdp-conformance run` command."
            ) from None


def _name(index: int, card: Any) -> str:
    return f"node {index} ({card['host']})"
