"""Starts the processes of ranks, for cases and for scripts alike, and hears them until they end."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from fsdp_conformance.ranks.messages import Exited
from fsdp_conformance.ranks.processes import WorkerProcess

#: From one rank in one turn, so that it cannot starve the others.
_MOST_MESSAGES = 256
#: A rank that has hung up is about to end.
_SECONDS_FOR_THE_DYING = 0.005


class Supervisor:
    """Args:
    own: The caller's connections. They also end a wait, and no rank inherits them.
    """

    def __init__(self, own: Iterable[Connection] = ()) -> None:
        self._own = list(own)
        #: Those that have not ended, by a number of the caller's choice.
        self.workers: dict[int, WorkerProcess] = {}

    def fork(self, number: int, serve: Callable[[Connection], None]) -> None:
        inherited = [connection.fileno() for connection in self._own]
        for other in self.workers.values():
            inherited += [other.connection.fileno(), other.output.reader]
        self.workers[number] = WorkerProcess.fork(serve, inherited)

    def listen(self, timeout: float) -> Iterator[tuple[int, Any]]:
        """The workers' messages. Each one's last is `Exited`, and until then its output can be taken."""
        sources: list[Any] = [*self._own]
        for worker in self.workers.values():
            sources += [] if worker.hung_up else [worker.connection]
            sources += [] if worker.output.ended else [worker.output]
        is_one_dying = any(worker.hung_up for worker in self.workers.values())
        ready = wait(sources, _SECONDS_FOR_THE_DYING if is_one_dying else timeout)
        for number, worker in list(self.workers.items()):
            if worker.output in ready:
                worker.output.drain()
            if worker.connection in ready:
                yield from ((number, message) for message in _pending(worker))
            # Not by its pipe, which data-loader workers can keep open.
            elif (code := worker.exit_code()) is not None:
                yield from ((number, message) for message in _pending(worker))
                yield number, Exited(code)
                self.workers.pop(number).close()

    def kill_all(self) -> None:
        for worker in self.workers.values():
            worker.kill()
        for worker in self.workers.values():
            with suppress(ChildProcessError):
                worker.exit_code(block=True)


def _pending(worker: WorkerProcess) -> list[Any]:
    messages: list[Any] = []
    try:
        while not worker.hung_up and len(messages) < _MOST_MESSAGES and worker.connection.poll():
            messages.append(worker.connection.recv())
    except (EOFError, OSError):
        worker.hung_up = True
    return messages
