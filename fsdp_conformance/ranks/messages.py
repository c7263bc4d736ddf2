"""What passes between the runner, a node's fork server and its workers. No torch: all is plain data."""

from dataclasses import dataclass, field
from enum import Enum

from fsdp_conformance.report.model import Difference, MemoryChart
from fsdp_conformance.settings import Settings
from fsdp_conformance.spec.verdicts import Verdict


class Mode(Enum):
    """What a rank is."""

    PROCESS = "process"
    THREAD = "thread"
    #: One process that plays the last rank of a fake process group.
    FAKE = "fake"
    #: A new process with the rendezvous variables set and no process group.
    BARE = "bare"


@dataclass(frozen=True)
class Collective:
    kind: str
    group: str
    ranks: tuple[int, ...]
    #: How many collectives this rank had issued on the group before, in this case.
    index: int
    dtype: str
    #: The size of the whole data: a gather's output, a reduce-scatter's input.
    nbytes: int

    def __str__(self) -> str:
        members = ",".join(map(str, self.ranks)) if len(self.ranks) <= 8 else f"{len(self.ranks)} ranks"
        data = f" {self.nbytes} B {self.dtype}" if self.dtype else ""
        return f"#{self.index} {self.kind}{data} on [{members}]"


@dataclass(frozen=True)
class Machine:
    """What a node found when it loaded the adapter and chose the device."""

    adapter_name: str
    features: frozenset[str]
    world_sizes: frozenset[int] | None
    log_switch: dict[str, str]
    libraries: dict[str, str]
    versions: dict[str, str]
    device: str
    device_reason: str
    device_name: str
    #: The indices that this run may use; none on `cpu`.
    devices: tuple[int, ...]
    backend: str
    shared_backend: str | None
    cuda_redirected: bool
    #: Where the suites are installed.
    suites: str
    scratch: str = ""


@dataclass(frozen=True)
class Seat:
    """A worker's place in its team."""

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


@dataclass(frozen=True)
class CaseAddress:
    """How a worker finds a test method."""

    module: str
    file: str
    class_name: str
    method: str


@dataclass(frozen=True)
class Job:
    address: CaseAddress
    seed: int
    folder: str
    import_path: tuple[str, ...]
    #: For a correct-or-refused case: whether to include the thing that may be refused.
    trigger: bool | None = None


# Runner to fork server.


@dataclass(frozen=True)
class Prepare:
    settings: Settings
    import_path: tuple[str, ...]


@dataclass(frozen=True)
class Preload:
    """Work that the fork server does once, so that no later worker has to."""

    import_path: tuple[str, ...]
    #: Files to import. Only suites: other test files may start threads or open a device.
    suites: tuple[CaseAddress, ...]
    files_to_compile: tuple[str, ...]
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Start:
    worker: int
    seat: Seat


@dataclass(frozen=True)
class Forward:
    worker: int
    message: "Job | Rendezvous"


@dataclass(frozen=True)
class Kill:
    worker: int
    #: First have the worker print its threads' stacks.
    dump_stacks: bool = False


# Fork server to runner: also `Machine`, in answer to `Prepare`.


@dataclass(frozen=True)
class Progress:
    line: str


@dataclass(frozen=True)
class StepDone:
    """The time limit on loading is for each step, so that a slow machine is not taken for a hang."""


@dataclass(frozen=True)
class SetupFailed:
    message: str


@dataclass(frozen=True)
class FromWorker:
    worker: int
    message: "Rendezvous | Joined | Raised | Status | Exited"
    #: What the worker has printed since its last message that carried output.
    output: str = ""


@dataclass(frozen=True)
class Exited:
    #: Negative for a signal.
    code: int


# Between the runner and the relay on another node.


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class ServerLost:
    account: str


@dataclass(frozen=True)
class Farewell:
    #: The run's exit status.
    status: int


# Worker to runner.


@dataclass(frozen=True)
class Rendezvous:
    port: int


@dataclass(frozen=True)
class Joined:
    """The worker has started, so the case's time begins."""


@dataclass(frozen=True)
class Raised:
    """An exception on a rank, as text: the object itself may not survive pickling."""

    rank: int
    verdict: Verdict
    summary: str
    traceback: str = ""
    #: The implementation raised it, so it can be a refusal.
    by_implementation: bool = False
    #: It only says that another rank is gone or late.
    by_transport: bool = False
    missing_features: tuple[str, ...] = ()
    difference: Difference | None = None


@dataclass(frozen=True)
class RankWarning:
    category: str
    message: str
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.category}: {self.message}"


@dataclass
class Notes:
    """What a case records on a rank besides its outcome."""

    features: set[str] = field(default_factory=set)
    warnings: list[RankWarning] = field(default_factory=list)
    margin: float | None = None
    chart: MemoryChart | None = None


@dataclass(frozen=True)
class Status:
    """Where a rank is: sent while a case takes long, and when the rank has finished it."""

    rank: int
    finished: bool
    counts: dict[str, int]
    recent: tuple[Collective, ...]
    notes: Notes
    stack: str = ""
    #: A wait that `counts` cannot show: "send", "recv", or a threaded rank's "collective".
    blocked_in: str = ""
    #: The case left the process unfit for another.
    spent: bool = False
