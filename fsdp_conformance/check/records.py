"""What a run of the script is given, and what its ranks send back. All is plain data."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TypeVar

from fsdp_conformance.check.journal import Entry, Exported, Fingerprint, Leg, Moved, Stored
from fsdp_conformance.check.launch.lines import Command, Launch
from fsdp_conformance.check.launch.sizes import Room
from fsdp_conformance.check.rules import Rule, Waivers
from fsdp_conformance.observe.records import Collective
from fsdp_conformance.sandbox.view import is_within
from fsdp_conformance.spec.difference import Difference

E = TypeVar("E", bound=Entry)


class Purpose(Enum):
    """Why the script is run. The value tells the user."""

    FIRST = "running the script"
    SHADOW = "running it again with unsharded parameters"
    REPEAT = "running it again unchanged, to see whether it repeats itself"
    SAME_SEED = "running it again with one seed for all ranks"
    LARGE_GRADIENTS = "running it again with gradients that need clipping"
    PREEMPTED = "running it again up to a checkpoint, where it is stopped"
    RESUMED = "starting it again on what it left"
    ODD_RANKS = "running it again on an odd number of ranks"


@dataclass(frozen=True)
class Resuming:
    """What the user has said about resuming."""

    #: Added to the script's arguments.
    words: tuple[str, ...] = ()
    #: Also resume on this many ranks.
    ranks: int = 0
    #: Also resume after a save that was cut short.
    cuts_save: bool = False


@dataclass(frozen=True)
class Job:
    line: Launch | Command
    room: Room
    #: This many steps are watched closely, and kept for the shadow.
    steps: int
    #: Whether the run then goes on under the cheap monitors.
    goes_on: bool
    #: For how long after its first step it goes on.
    seconds: float
    seed: int
    timeout: float
    max_memory: float
    waivers: Waivers
    #: A folder that all runs share.
    scratch: Path
    device: str
    #: Where the engine's API is. Empty for PyTorch's own.
    api_modules: tuple[str, ...] = ()
    #: Whether somebody will read the files that the first run writes.
    files_matter: bool = False
    purpose: Purpose = Purpose.FIRST
    #: For `LARGE_GRADIENTS`: the backward after which they are enlarged.
    enlarged_backward: int = 0
    #: Known once the launch has been scaled.
    world_size: int = 0
    resuming: Resuming = Resuming()
    leg: Leg | None = None
    #: A run that goes on stops after this step at the latest.
    last_step: int = 0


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
class Note:
    """Worth knowing, and no mistake."""

    rule: Rule
    what: str


@dataclass(frozen=True)
class Unchecked:
    rules: tuple[Rule, ...]
    why: str
    #: The script has no such thing, so no longer run could check it.
    is_inapplicable: bool = False


class Evidence(Enum):
    """Evidence that the subject of a rule has happened."""

    BACKWARD = auto()
    EVALUATION = auto()
    #: Sent now and then, since an evaluation may issue no collective.
    SIGN_OF_LIFE = auto()
    TRACED_DEVICE = auto()
    TIE = auto()
    SCALER = auto()
    CLEARED_GRADIENTS = auto()
    #: By one of PyTorch's functions, in a way that cannot differ between ranks.
    GLOBAL_CLIPPING = auto()
    #: The script's own source reads `.grad`.
    OWN_GRADIENT_CODE = auto()
    #: A sampler that shuffles has begun an epoch without being told which.
    UNNUMBERED_EPOCH = auto()
    LATER_EPOCH = auto()
    #: A scheduler is stepped several times for each step of the optimizer.
    HURRIED_SCHEDULE = auto()
    #: The script's own source compares times, so it may stop by the clock.
    DEADLINE = auto()
    DIVIDE_FACTOR = auto()
    BATCH_NORM = auto()
    BACKGROUND_SAVE = auto()
    EARLY_STOPPING = auto()


@dataclass(frozen=True)
class Stepped:
    """Sent for every step, where a `Step` describes only some."""

    optimizer: int
    number: int
    learning_rate: float


@dataclass(frozen=True)
class Landmark:
    """A line of the script that saves, loads or communicates."""

    line: str
    source: str = ""
    has_run: bool = False


@dataclass(frozen=True)
class ClippingNorm:
    step: int
    line: str
    group: tuple[int, ...]
    value: float


@dataclass(frozen=True)
class ObservedSetup:
    """What really trains, in words, as of the first step."""

    apis: list[str]
    meshes: list[str]
    devices: list[str]
    weight_dtypes: list[str]
    compute_dtypes: list[str]
    reduce_dtypes: list[str]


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
class InitialValue:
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
    #: Digests of the gradient as backward left it, and as the optimizer got it.
    raw_gradient: str
    used_gradient: str
    #: What the former was multiplied by to give the latter, if that is all that happened.
    gradient_factor: float | None
    is_managed: bool
    has_gradient: bool
    #: The last backward gave it a gradient, and the step found none.
    was_cleared: bool
    was_finite: bool
    is_finite: bool
    dtype: str
    learning_rate: float


@dataclass(frozen=True)
class Memory:
    step: int
    nbytes: int
    allocations: int
    #: The script's variable that grows with it, and the line that adds to that.
    holder: str = ""
    line: str = ""
    #: Whether that variable has a `maxlen`, and whether the script has code that limits it.
    is_bounded: bool = False
    may_shrink: bool = False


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
    #: How many the run has made.
    backwards: int
    pieces: dict[str, PieceStep]
    #: The parameters of the sharded models that have a gradient, in this optimizer or not.
    with_gradient: list[str]
    #: The parameters of optimizers that have not stepped yet.
    awaiting_step: list[str]
    #: The line that made the optimizer, and whether sharding later replaced parameters that it holds.
    made_at: str
    is_stale: bool
    #: The arguments of the training forwards since the last step, with the ranks that shard that model.
    batches: list[tuple[tuple[int, ...], Fingerprint, str]]
    epoch_repeated_at: str
    origins: dict[str, InitialValue]
    #: A digest of the buffers before the first forward.
    first_buffers: str
    unset_buffers: list[str]
    emptied_at: str
    #: The accelerators that hold the parameters, with the node and the numbering that it has for them.
    devices: frozenset[tuple[str, int]]
    memory: Memory | None
    costs: Costs


@dataclass(frozen=True)
class Saved:
    """Weights or an optimizer's state were written."""

    #: Empty for a buffer in memory.
    path: str
    step: int
    line: str
    #: The function that was given this rank's shards, if it was.
    shards_given_to: str = ""


@dataclass(frozen=True)
class Ended:
    has_sharded: bool
    #: The exception's last line, the script's line that it came from, and its traceback.
    error: str = ""
    line: str = ""
    traceback: str = ""
    #: The check stopped it.
    was_cut_short: bool = False


@dataclass
class RankLog:
    rank: int
    steps: list[Step] = field(default_factory=list)
    #: For the shadow, which has no `steps`: the first optimizer's.
    memory: list[Memory] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    saves: list[Saved] = field(default_factory=list)
    stepped: list[Stepped] = field(default_factory=list)
    norms: list[ClippingNorm] = field(default_factory=list)
    landmarks: list[Landmark] = field(default_factory=list)
    setups: list[ObservedSetup] = field(default_factory=list)
    events: Counter[Evidence] = field(default_factory=Counter)
    margins: list[float] = field(default_factory=list)
    ended: Ended | None = None
    output: str = ""
    journal: list[Entry] = field(default_factory=list)

    def entries(self, kind: type[E]) -> list[E]:
        return [each for each in self.journal if isinstance(each, kind)]


@dataclass
class Run:
    logs: list[RankLog]
    findings: list[Finding] = field(default_factory=list)
    #: Why the run broke off.
    failure: str = ""
    failed_rank: int = 0
    was_interrupted: bool = False
    #: The check stopped a script that would have gone on.
    was_cut_short: bool = False
    matched_collectives: int = 0
    #: How the launch was scaled down, and the environment of its ranks.
    scaling: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    #: What the sandbox kept it from doing, each as the end of "It tried to ...".
    refusals: list[str] = field(default_factory=list)
    #: What the first run has written, where it had a view of its own.
    files: list[Stored] = field(default_factory=list)

    @property
    def step_count(self) -> int:
        return max((each.number for log in self.logs for each in log.stepped), default=0)

    @property
    def is_unfinished(self) -> bool:
        """Whether the script would have had more steps to show."""
        return self.was_cut_short or self.was_interrupted or bool(self.failure or self.findings)

    def entries(self, kind: type[E]) -> list[E]:
        return [each for log in self.logs for each in log.entries(kind)]

    def final_path(self, export: Exported) -> str:
        """Where the script's renames have taken its file. A temporary name may serve every save."""
        path = export.path
        for move in (each for each in self.entries(Moved) if each.step >= export.step):
            path = move.target + path.removeprefix(move.source) if is_within(path, move.source) else path
        return path

    def saw(self, event: Evidence) -> bool:
        return any(log.events[event] for log in self.logs)
