"""What a run of the script is given, and what its ranks send back. All is plain data."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from fsdp_conformance.observe.records import Collective
from fsdp_conformance.results import Difference
from fsdp_conformance.script.rules import Rule, Waivers

#: For each tensor of a forward's arguments, its size and two sums of its values.
Fingerprint = tuple[tuple[int, float, float], ...]


@dataclass(frozen=True)
class Job:
    target: str
    is_module: bool
    arguments: tuple[str, ...]
    world_size: int
    steps: int
    seed: int
    timeout: float
    max_memory: int
    waivers: Waivers
    scratch: Path
    device: str
    #: Where the engine's API is. Empty for PyTorch's own.
    api_modules: tuple[str, ...] = ()
    is_shadow: bool = False


class Blame(str, Enum):
    SCRIPT = "the script"
    ENGINE = "the engine"


@dataclass(frozen=True)
class Finding:
    rule: Rule
    blame: Blame
    what: str
    remedy: str
    #: Counted from 1.
    step: int
    ranks: tuple[int, ...]
    #: "path:line"
    line: str = ""
    difference: Difference | None = None


@dataclass(frozen=True)
class Unchecked:
    rules: tuple[Rule, ...]
    why: str


@dataclass(frozen=True)
class Compared:
    """The shadow has compared one more step."""

    margin: float


@dataclass(frozen=True)
class Issued:
    collective: Collective
    step: int
    line: str
    by_engine: bool


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    nbytes: int
    trainable_bytes: int
    #: Otherwise the script is still building the model.
    is_complete: bool


@dataclass(frozen=True)
class Origin:
    """A parameter as it was given to the engine."""

    group: tuple[int, ...]
    digest: str
    line: str
    #: Whether it still had those values when training began.
    is_kept: bool


@dataclass(frozen=True)
class PieceStep:
    """What one step did to this rank's piece of a parameter."""

    #: Equal on the ranks that hold the same piece.
    place: str
    before: str
    after: str
    is_managed: bool
    has_gradient: bool
    was_finite: bool
    is_finite: bool
    dtype: str
    learning_rate: float


@dataclass(frozen=True)
class Memory:
    nbytes: int
    allocations: int
    #: The script's variable that grows with it, and the line that adds to that.
    holder: str = ""
    line: str = ""


@dataclass(frozen=True)
class Costs:
    """Bytes on one rank."""

    peak: int
    weights: int
    gradients: int
    optimizer_state: int
    #: By kind of collective, since the optimizer's last step.
    traffic: dict[str, int]
    largest_unit: tuple[str, int]


@dataclass(frozen=True)
class Step:
    optimizer: int
    #: Of this optimizer, from 1.
    number: int
    line: str
    pieces: dict[str, PieceStep]
    #: The parameters of the sharded models that have a gradient, in this optimizer or not.
    with_gradient: list[str]
    #: The line that made the optimizer, and whether sharding later replaced parameters that it holds.
    made_at: str
    is_stale: bool
    #: The arguments of the training forwards since the last step, with the ranks that shard that model.
    batches: list[tuple[tuple[int, ...], Fingerprint, str]]
    epoch_repeated_at: str
    origins: dict[str, Origin]
    unset_buffers: list[str]
    emptied_at: str
    #: The accelerators that hold the parameters, as this machine numbers them.
    devices: frozenset[tuple[str, int]]
    memory: Memory | None
    costs: Costs


@dataclass(frozen=True)
class SavedShards:
    path: str
    step: int
    line: str


@dataclass(frozen=True)
class Ended:
    has_sharded: bool
    #: The exception's last line, the script's line that it came from, and its traceback.
    error: str = ""
    line: str = ""
    traceback: str = ""


@dataclass
class RankLog:
    rank: int
    steps: list[Step] = field(default_factory=list)
    #: For the shadow, which has no `steps`: the first optimizer's.
    memory: list[Memory] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    saves: list[SavedShards] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)
    ended: Ended | None = None
    output: str = ""
