"""Sends without waiting for the other end, which may itself be waiting to be heard."""

import os
import pickle
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

_FLUSH_SECONDS = 1.0


class Outbox:
    """It reports no broken connection. Whoever reads from that finds it ended."""

    def __init__(self, connection: Connection) -> None:
        self._queue = SimpleQueue[bytes | None]()
        # A descriptor of its own, whose number cannot be reused in the middle of a message.
        own = Connection(os.dup(connection.fileno()))
        self._thread = threading.Thread(target=self._write, args=(own,), daemon=True)
        self._thread.start()

    def send(self, message: object) -> None:
        self._queue.put(pickle.dumps(message))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_FLUSH_SECONDS)

    def _write(self, connection: Connection) -> None:
        with connection, suppress(OSError):
            for data in iter(self._queue.get, None):
                connection.send_bytes(data)
