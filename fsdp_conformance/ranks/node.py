"""The runner's handle on one node's fork server."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from fsdp_conformance.ranks import messages
from fsdp_conformance.ranks.cluster.link import interface_of, is_loopback
from fsdp_conformance.ranks.outbox import Outbox
from fsdp_conformance.ranks.processes import spawn_module
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import Settings

LOOPBACK = "127.0.0.1"
#: Seconds for importing torch on a cold disk, beyond a case's timeout.
_IMPORT_ALLOWANCE = 30.0
_BUILD_ALLOWANCE = 900.0
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_LAUNCHER_PREFIXES = ("MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_")


class NodeLost(SetupError):
    """A fork server is gone, so the run cannot go on."""


class Node:
    def __init__(self, connection: Connection, name: str, host: str = LOOPBACK) -> None:
        self.connection = connection
        self._outbox = Outbox(connection)
        self.name = name
        #: The address at which other nodes' ranks reach this one's.
        self.host = host

    def send(self, message: object) -> None:
        self._outbox.send(message)

    def receive(self) -> object:
        try:
            return self.connection.recv()
        except (EOFError, OSError) as error:
            raise NodeLost(self.loss_message()) from error

    def prepare(self, settings: Settings) -> None:
        self.send(messages.Prepare(settings, tuple(sys.path)))

    def check_alive(self) -> None:
        """Raises `NodeLost` for a node that has gone without closing its connection."""

    def await_machine(self, settings: Settings, progress: Callable[[str], None]) -> messages.Machine:
        started, patience = time.monotonic(), settings.timeout + _IMPORT_ALLOWANCE
        while time.monotonic() - started < patience:
            try:
                self.check_alive()
                message = self.receive() if self.connection.poll(0.5) else None
            except NodeLost as lost:
                raise SetupError(f"Loading {settings.adapter} did not finish. {lost}") from None
            if isinstance(message, messages.Machine):
                return message
            if isinstance(message, messages.SetupFailed):
                is_only_node = self.name == LocalNode.ONLY
                raise SetupError(message.message if is_only_node else f"On {self.name}: {message.message}")
            if isinstance(message, messages.StepDone):
                started = time.monotonic()
            if isinstance(message, messages.Progress):
                progress(message.line)
                patience = _BUILD_ALLOWANCE
        raise SetupError(
            f"Loading {settings.adapter} did not finish within {patience:.0f} s on {self.name}. "
            f"If its import is slow rather than stuck, raise --fsdp-timeout.\n{self.whereabouts()}".strip()
        )

    def whereabouts(self) -> str:
        """The fork server's stack, where it can be had."""
        return ""

    def loss_message(self) -> str:
        return f"Lost {self.name}: the connection to it broke."

    def close(self) -> None:
        self._outbox.close()
        self.connection.close()


class LocalNode(Node):
    ONLY = "this machine"

    def __init__(self, host: str = LOOPBACK, name: str = ONLY) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the node
        self._scratch = ""
        module = "fsdp_conformance.ranks.forkserver"
        self._inherited = _inheritance()
        self.process, connection = spawn_module(module, rank_environment(host), self._log.fileno())
        super().__init__(connection, name, host)

    @property
    def is_current(self) -> bool:
        """Whether one that started now would inherit the same: a `conftest.py` may have set variables."""
        return self._inherited == _inheritance()

    def receive(self) -> object:
        message = super().receive()
        if isinstance(message, messages.Machine):
            self._scratch = message.scratch
        return message

    def whereabouts(self) -> str:
        self.process.send_signal(signal.SIGUSR1)
        time.sleep(0.5)
        lines = [line for line in self._printed(20_000).splitlines() if "<frozen importlib" not in line]
        return "\n".join(lines)

    def loss_message(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        return f"The fork server ended with status {self.process.returncode}.\n{self._printed(4000)}".strip()

    def close(self) -> None:
        super().close()
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self._log.close()
        if self._scratch:  # a fork server that was killed has left it behind
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _printed(self, last_bytes: int) -> str:
        log = self._log.fileno()
        text = os.pread(log, last_bytes, max(0, os.fstat(log).st_size - last_bytes)).decode(errors="replace")
        return text.partition("\nExtension modules:")[0].strip()


def _inheritance() -> tuple[dict[str, str], str, list[str]]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return variables, os.getcwd(), [entry for entry in sys.path if _holds_torch(entry)]


def _holds_torch(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, "torch"))


def rank_environment(host: str) -> dict[str, str]:
    """This process's environment, less any launcher's variables, plus what ranks need."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHER_VARIABLES and not name.startswith(_LAUNCHER_PREFIXES)
    }
    defaults = {
        "OMP_NUM_THREADS": "1",
        # Keeps glibc from handing freed memory back, and paying a page fault for it again.
        "MALLOC_TOP_PAD_": str(16 * 2**20),
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS is deterministic only with a fixed workspace
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # otherwise `torch.cuda.is_available()` spoils a fork
    }
    if is_loopback(host):
        interface = "lo0" if sys.platform == "darwin" else "lo"
        inherited |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    elif outward := interface_of(host):
        defaults["GLOO_SOCKET_IFNAME"] = outward  # gloo would go by the host's name, which often is loopback
    return defaults | inherited
