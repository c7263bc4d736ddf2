"""Which addresses a run may reach."""

import fcntl
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from urllib.parse import urlsplit
from urllib.request import getproxies

from fsdp_conformance.sandbox import kernel

_SSH, _NAMES, _WEB = 22, 53, (80, 443)
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1


class Network(Enum):
    LOOPBACK = "loopback"
    #: Python may also reach the web. Other programs may not, since nothing tells their uploads apart.
    DOWNLOADS = "downloads"
    OPEN = "open"

    def permits(self, host: str, port: int, pid: int) -> bool:
        if self is Network.OPEN:
            return True
        # Both lead out of the sandbox, from loopback too.
        if port == _SSH:
            return False
        if is_loopback(host) and port not in _ports_of(getproxies().values()):
            return True
        if self is Network.LOOPBACK:
            return False
        is_web = port in (*_WEB, *_ports_of([*getproxies().values(), os.getenv("HF_ENDPOINT", "")]))
        # Seen from outside, a path in a view begins with the view's root.
        is_python = os.readlink(f"/proc/{pid}/exe").endswith(os.path.realpath(sys.executable))
        return port == _NAMES or (is_web and is_python)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def internet_address(raw: bytes) -> tuple[str, int] | None:
    """Host and port of a `sockaddr`, if it is IPv4's or IPv6's."""
    family, port = int.from_bytes(raw[:2], sys.byteorder), int.from_bytes(raw[2:4], "big")
    host = {socket.AF_INET: raw[4:8], socket.AF_INET6: raw[8:24]}.get(family)  # type: ignore[call-overload]
    return (str(ipaddress.ip_address(host)), port) if len(host or b"") in (4, 16) else None


def cut_off() -> None:
    """For a run that no guard watches: it gets a loopback of its own, and no other interface."""
    kernel.call("unshare", kernel.NEW_NETWORK)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _ports_of(urls: Iterable[str]) -> set[int | None]:
    ports = set()
    for url in urls:
        with suppress(ValueError):
            ports.add(urlsplit(url if "//" in url else f"//{url}").port)
    return ports
