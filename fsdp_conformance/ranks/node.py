"""The runner's handle on one node's fork server."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from fsdp_conformance.errors import SetupError
from fsdp_conformance.ranks import messages
from fsdp_conformance.ranks.processes import spawn_module
from fsdp_conformance.settings import Settings

LOOPBACK = "127.0.0.1"
#: Seconds for importing torch on a cold disk, beyond a case's timeout.
_IMPORT_ALLOWANCE = 30.0
_BUILD_ALLOWANCE = 900.0


class NodeLost(Exception):
    """A fork server is gone, so the run cannot go on."""


class Node:
    def __init__(self, connection: Connection, name: str, host: str = LOOPBACK) -> None:
        self.connection = connection
        self.name = name
        #: The address at which other nodes' ranks reach this one's.
        self.host = host

    def send(self, message: object) -> None:
        try:
            self.connection.send(message)
        except OSError as error:
            raise NodeLost(self.loss_message()) from error

    def receive(self) -> object:
        try:
            return self.connection.recv()
        except (EOFError, OSError) as error:
            raise NodeLost(self.loss_message()) from error

    def prepare(self, settings: Settings) -> None:
        self.send(messages.Prepare(settings, tuple(sys.path)))

    def await_machine(self, settings: Settings, progress: Callable[[str], None]) -> messages.Machine:
        patience = settings.timeout + _IMPORT_ALLOWANCE
        while self.connection.poll(patience):
            try:
                message = self.receive()
            except NodeLost as lost:
                raise SetupError(f"Loading {settings.adapter} ended its process. {lost}") from None
            if isinstance(message, messages.Machine):
                return message
            if isinstance(message, messages.SetupFailed):
                raise SetupError(message.message)
            if isinstance(message, messages.Progress):
                progress(message.line)
                patience = _BUILD_ALLOWANCE
        raise SetupError(
            f"Loading {settings.adapter} did not finish within {patience:.0f} s on {self.name}. "
            "If its import is slow rather than stuck, raise --fsdp-timeout."
        )

    def loss_message(self) -> str:
        return f"Lost the connection to {self.name}."

    def close(self) -> None:
        self.connection.close()


class LocalNode(Node):
    def __init__(self, host: str = LOOPBACK) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the node
        environment = rank_environment(loopback=host == LOOPBACK)
        module = "fsdp_conformance.ranks.forkserver"
        self._process, connection = spawn_module(module, environment, self._log.fileno())
        super().__init__(connection, "this machine", host)

    def loss_message(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 4000))
        printed = self._log.read().decode(errors="replace").strip()
        return f"The fork server ended with status {self._process.returncode}.\n{printed}".strip()

    def close(self) -> None:
        super().close()
        self._process.terminate()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._log.close()


def rank_environment(*, loopback: bool) -> dict[str, str]:
    """This process's environment, less any launcher's variables, plus what ranks need."""
    launcher = (
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "MASTER_",
        "GROUP_",
        "ROLE_",
        "TORCHELASTIC_",
    )
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(launcher)}
    defaults = {
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS is deterministic only with a fixed workspace
    }
    if loopback:
        interface = "lo0" if sys.platform == "darwin" else "lo"
        inherited |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return defaults | inherited
