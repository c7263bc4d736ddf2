"""What a rank is, and what it is asked to run. No torch: all is plain data."""

from dataclasses import dataclass, field
from enum import Enum

from fsdp_conformance.trial.settings import Settings


class Mode(Enum):
    """What a rank is."""

    PROCESS = "process"
    THREAD = "thread"
    #: One process that plays the last rank of a fake process group.
    FAKE = "fake"
    #: A new process with the rendezvous variables set and no process group.
    BARE = "bare"


class Tracing(Enum):
    """What a second run of a failing case notes about the engine."""

    #: Which lines write each tensor.
    WRITERS = "writers"
    #: Which functions run just before an exception.
    TRAIL = "trail"


@dataclass(frozen=True)
class WorkerConfig:
    """Which rank of which world a worker process is."""

    settings: Settings
    mode: Mode
    rank: int
    world_size: int
    #: On an accelerator it is the device's index, which is what libraries take it for.
    local_rank: int
    device: str
    device_index: int
    backend: str
    #: Where rank 0 listens.
    host: str
    #: Variables that must be set before torch is imported, which takes a new interpreter.
    environment: dict[str, str] = field(default_factory=dict)
    #: Some ranks of this world have the same device.
    shares_device: bool = False

    @property
    def backend_with_cpu(self) -> str:
        """For a group that takes CPU tensors as well."""
        if "gloo" in self.backend:
            return self.backend
        return f"cpu:gloo,{self.device}:{self.backend.rpartition(':')[2]}"


@dataclass(frozen=True)
class CaseAddress:
    """How a worker finds a test method."""

    module: str
    file: str
    class_name: str
    method: str
    #: The module name and file of each `conftest.py` that pytest has loaded for it, outermost first.
    conftests: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class CaseJob:
    case_id: str
    address: CaseAddress
    seed: int
    folder: str
    import_path: tuple[str, ...]
    #: For a correct-or-refused case: whether to include the thing that may be refused.
    trigger: bool | None = None
    #: Read the state only when training is over: an earlier attempt raised in such a read.
    reads_last: bool = False
    #: For a generated case: the program to run in place of its own.
    program: str | None = None
    #: For a generated case: leave out the monitors that follow the comparison with the oracle.
    oracle_only: bool = False
    tracing: Tracing | None = None
    #: Leave out the case's settings for these features, which are keys of `OPTIONAL_FIELDS`.
    without: tuple[str, ...] = ()
