"""Authenticated connections between nodes, and the addresses at which they reach each other."""

import fcntl
import ipaddress
import socket
import struct
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

#: A node that says nothing for this long is lost.
SILENCE_SECONDS = 10
_SIOCGIFADDR = 0x8915


def address_towards(peer: str) -> str:
    """This machine's address on the route to `peer`. No packet is sent."""
    found = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_of(address: str) -> str | None:
    """The network interface whose first IPv4 address this is."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def listen(address: str) -> socket.socket:
    """On this one address, at a port that the system picks."""
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def accept(listener: socket.socket, secret: bytes) -> Connection | None:
    """The next caller, or `None` if it does not know the secret. Nothing is unpickled before it has."""
    connection = _as_connection(listener.accept()[0])
    try:
        deliver_challenge(connection, secret)
        answer_challenge(connection, secret)
    except (AuthenticationError, AssertionError, EOFError, OSError):
        connection.close()
        return None
    return connection


def connect(address: str, port: int, secret: bytes) -> Connection:
    connection = _as_connection(socket.create_connection((address, port), SILENCE_SECONDS))
    connection.poll(6 * SILENCE_SECONDS)  # other callers may be ahead
    answer_challenge(connection, secret)
    deliver_challenge(connection, secret)
    return connection


def _as_connection(stream: socket.socket) -> Connection:
    stream.setblocking(True)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Neither half a message nor data that is never acknowledged may keep a node waiting.
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", SILENCE_SECONDS, 0))
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS)
    return Connection(stream.detach())
