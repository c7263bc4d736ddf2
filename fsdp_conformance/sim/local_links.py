"""Direct sockets between the ranks of a group on one machine, for the small collectives that most are.

Gloo passes each collective through two more threads, which costs many times more than moving its data.
"""

import ctypes
import os
import secrets
import socket
import struct
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

#: Two such messages fit a socket's buffer, so that every rank can send before any receives.
MOST_BYTES = 64 * 1024
_HEADER = struct.Struct("=cq")
_Memory = ctypes.c_char * MOST_BYTES
_links: weakref.WeakKeyDictionary[dist.ProcessGroup, "Links | None"] = weakref.WeakKeyDictionary()


class Links:
    def __init__(self, rank: int, peers: dict[int, socket.socket]) -> None:
        self._rank, self._peers = rank, peers
        for peer in peers.values():
            weakref.finalize(self, peer.close)

    def gather(self, kind: bytes, output: torch.Tensor, part: torch.Tensor) -> bool:
        """Put every rank's dense `part` into `output`.

        Returns `False`, on every rank, if they are large or the ranks disagree: that is left to the backend.
        """
        size = part.nbytes
        header, carried = _HEADER.pack(kind, size), size if size <= MOST_BYTES else 0
        start, agreed = output.data_ptr(), True
        heard = bytearray(_HEADER.size)
        try:
            for peer in self._peers.values():
                peer.sendmsg((header, _memory(part.data_ptr(), carried)), (), socket.MSG_NOSIGNAL)
            for rank, peer in self._peers.items():
                if not peer.recvmsg_into((heard, _memory(start + rank * size, carried)))[0]:
                    raise ConnectionResetError
                agreed &= heard == header
        except BlockingIOError:
            raise dist.DistBackendError("Timed out waiting for another rank's collective") from None
        except ConnectionError:
            raise dist.DistBackendError("Connection closed by peer") from None
        if agreed and carried:
            ctypes.memmove(start + self._rank * size, part.data_ptr(), size)
        return agreed and carried == size


def links_of(group: dist.ProcessGroup, backend: Any) -> Links | None:
    """Connects on first use, which is itself a collective. `None` if the group cannot have any."""
    if group not in _links:
        is_kept = group in dist.distributed_c10d._world.pg_map  # or this object would be new each time
        _links[group] = _connect(backend) if is_kept and isinstance(backend, dist.ProcessGroupGloo) else None
    return _links[group]


def _memory(address: int, size: int) -> memoryview | bytearray:
    return memoryview(_Memory.from_address(address))[:size] if size else bytearray()


def _connect(backend: Any) -> Links | None:
    rank, size = backend.rank(), backend.size()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        name = f"fsdp-sim-{secrets.token_hex(12)}"
        listener.bind(f"\0{name}")
        listener.listen(size)
        cards = [card.split() for card in _share(backend, f"{_network()} {name}")]
        if len({network for network, _ in cards}) > 1:
            return None
        peers = {}
        for earlier in range(rank):
            peers[earlier] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            peers[earlier].connect(f"\0{cards[earlier][1]}")
            peers[earlier].send(str(rank).encode())
        _share(backend, "connected")  # gloo notices a rank that has died, and `accept` would not
        for _ in range(rank + 1, size):
            peer = listener.accept()[0]
            peers[int(peer.recv(16))] = peer
    patience = struct.pack("ll", *divmod(int(backend.options._timeout.total_seconds() * 1e6), 10**6))
    for peer in peers.values():
        peer.setblocking(True)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * MOST_BYTES)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, patience)
    return Links(rank, peers)


def _network() -> str:
    """The same for the processes that can reach each other's sockets."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return secrets.token_hex(8)


def _share(backend: Any, text: str) -> list[str]:
    own = torch.frombuffer(bytearray(text.ljust(128).encode()), dtype=torch.uint8)
    rows = [torch.empty_like(own) for _ in range(backend.size())]
    backend.allgather([rows], [own]).wait()
    return [bytes(row.tolist()).decode() for row in rows]
