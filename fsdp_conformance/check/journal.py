"""What a rank notes about the life of a run: data, draws, state, files and scores. All is plain data."""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

#: For each tensor of a forward's arguments, its size and two sums of its values.
Fingerprint = tuple[tuple[int, float, float], ...]
#: A NumPy array of a tensor's values at fixed positions, with NaN for those that the rank does not hold.
Samples = Any
#: What people call a running average of the weights.
AVERAGE = re.compile(r"(?i)(?<![a-z])(?<!exp_)(ema|swa|avg|averag|shadow)(?!il)")


class Entry:
    """Steps are counted from 1, and what happens between two steps belongs to the later one."""


@dataclass(frozen=True)
class Draw:
    """The last that one line drew in a step."""

    #: A digest of the generator's state before it.
    state: str
    shape: tuple[int, ...] = ()
    #: Dropout and its like, as against noise, timesteps and choices of data.
    is_mask: bool = False
    is_in_module: bool = False
    times: int = 1


@dataclass(frozen=True)
class Moment(Entry):
    """What went into a step."""

    step: int
    #: As `time.time()` gives it.
    clock: float
    #: The arguments of the training forwards, their shapes, and the ranks that share the model's batch.
    fed: tuple[Fingerprint, ...]
    shapes: frozenset[tuple[int, ...]]
    group: tuple[int, ...]
    #: The last batch that a `DataLoader` gave.
    fetched: Fingerprint
    begins_epoch: bool
    #: Where a sampler has shuffled exactly as for an earlier epoch.
    reshuffled_alike_at: str
    draws: dict[str, Draw]
    #: The generators' states before the first few draws.
    first_states: frozenset[str]
    #: The learning rate and its like, by optimizer and group.
    settings: dict[str, float]
    #: Some values of the first forward's largest floating-point argument, which noise does not hide.
    glimpse: tuple[float, ...]


@dataclass(frozen=True)
class Epoch(Entry):
    """What a loader took from its data set, from its start to its end."""

    step: int
    line: str
    #: Among those that ended on this line, from 1.
    number: int
    size: int
    indices: tuple[int, ...]
    batches: int
    #: It has PyTorch's `DistributedSampler`.
    is_distributed: bool


@dataclass(frozen=True)
class Schedule(Entry):
    """A scheduler as the script has left it."""

    line: str
    #: In its own steps; 0 if its decay has no end.
    decay_end: int
    steps_taken: int
    #: Its optimizer has stepped.
    drives: bool


@dataclass(frozen=True)
class Discarded(Entry):
    """Gradients that no step had used were cleared, and the step used a later backward's."""

    step: int
    line: str


@dataclass(frozen=True)
class Buffers(Entry):
    """Digests of the saved buffers of the script's own layers, before a step's first forward."""

    step: int
    digests: dict[str, str]


@dataclass(frozen=True)
class LoaderEnded(Entry):
    """One that no `DistributedSampler` keeps equally long on all ranks."""

    step: int


@dataclass(frozen=True)
class Augmented(Entry):
    """A data set drew random numbers for a batch, in the rank or in one of its workers."""

    where: str
    state: str


@dataclass(frozen=True)
class Parameter:
    numel: int
    #: Before sharding.
    shape: tuple[int, ...] | None


@dataclass(frozen=True)
class Catalogue(Entry):
    #: In the order of the rows of `Weights`.
    trainable: dict[str, Parameter]
    #: Other names of tied parameters, and the names of frozen parameters and of buffers.
    aliases: dict[str, str]
    others: frozenset[str]
    #: Whether the model is also split over ranks that share their batch.
    is_model_parallel: bool
    #: The number of elements and the samples of each frozen parameter, as of the first step.
    frozen: dict[str, tuple[int, Samples]]


@dataclass(frozen=True)
class Weights(Entry):
    steps_done: int
    rows: Samples


@dataclass(frozen=True)
class SavedTensor:
    #: The keys that lead to its dictionary, and its own.
    container: str
    key: str
    shape: tuple[int, ...]
    dtype: str
    samples: Samples
    is_finite: bool


@dataclass(frozen=True)
class Exported(Entry):
    """What one call gave to a file."""

    step: int
    path: str
    line: str
    tensors: tuple[SavedTensor, ...]
    #: The keys near the top that do not hold weights.
    keys: frozenset[str]
    #: Digests of what may be the states of generators.
    states: frozenset[str]
    #: The parameters that the script has changed since the last step, as when it loads its best weights.
    edited: frozenset[str]
    is_distributed: bool
    is_in_background: bool
    node: str

    @property
    def has_optimizer_state(self) -> bool:
        names = (*self.keys, *(f"{each.container}.{each.key}" for each in self.tensors))
        return any(re.search(r"exp_avg|momentum_buffer|square_avg|param_groups", name) for name in names)


@dataclass(frozen=True)
class Stored:
    """A file as the run has left it. Only recent files of weights are read."""

    path: str
    #: As `time.time()` gives it.
    changed: float
    tensors: tuple[SavedTensor, ...]
    keys: frozenset[str]
    #: Why it cannot be loaded, as the rest of a sentence about it.
    flaw: str


@dataclass(frozen=True)
class Swallowed(Entry):
    """The script has caught an exception on its way to a save, and goes on without that save."""

    save: str
    error: str
    line: str


@dataclass(frozen=True)
class Moved(Entry):
    step: int
    source: str
    target: str


@dataclass(frozen=True)
class Loaded(Entry):
    path: str
    line: str
    #: When the file was last changed.
    changed: float


@dataclass(frozen=True)
class ResumeFlag(Entry):
    """An option of the script's own parser that is named for resuming, and was not given."""

    option: str
    #: `None` for a switch.
    kind: type | None


@dataclass(frozen=True)
class LibraryCheckpoint(Entry):
    """A trainer whose way to resume is known has saved all that it needs."""

    step: int
    path: str


@dataclass(frozen=True)
class ToldToResume(Entry):
    """`check` has given a library's trainer the checkpoint, since the script did not."""

    how: str


@dataclass(frozen=True)
class Preempted(Entry):
    """A save was cut short, and the whole job ends here."""


class Part(Enum):
    """The value names it for the user."""

    WEIGHTS = "the weights"
    OPTIMIZER = "the optimizer's state"
    SCALER = "the gradient scaler's state"
    BUFFERS = "the model's buffers"
    COPY = "a copy of the weights, such as their average or a reference model"


@dataclass(frozen=True)
class Sketch:
    numel: int
    digest: str
    squares: float


@dataclass(frozen=True)
class State(Entry):
    """All that training depends on, as a step is about to be made."""

    step: int
    parts: dict[Part, dict[str, Sketch]]
    #: The names in `Part.COPY` of modules that have run.
    in_use: frozenset[str] = frozenset()
    #: The script holds a generator of NumPy's or Python's, whose draws are not seen.
    has_unseen_generator: bool = False


@dataclass(frozen=True)
class LossTerm(Entry):
    """A sum or a mean over the batch, on which the loss depends linearly."""

    step: int
    line: str
    #: Tells the terms of one loss apart.
    name: str
    #: What each element counts for in the loss, and how many there are or the script divides by.
    weight: float
    count: float
    #: The count is the rank's true number of elements.
    is_counted: bool
    #: It is the loss function's or `mean`'s own average, not a division that the script wrote.
    is_default_mean: bool
    #: The loss has one such term for each sample.
    is_one_sample: bool
    is_contrastive: bool = False


@dataclass(frozen=True)
class Evaluated(Entry):
    step: int
    first_batch: Fingerprint
    #: By a library that gives all ranks equally many batches.
    is_even: bool


@dataclass(frozen=True)
class Score(Entry):
    """A number that is compared with the best so far, or given to a scheduler."""

    step: int
    line: str
    value: float
    #: The script has reduced or gathered something since this step's evaluation began.
    is_combined: bool
    steers_schedule: bool = False


@dataclass(frozen=True)
class Leg:
    """One of several runs in a row on the same files."""

    #: It is stopped just before it makes this step. 0 lets it end by itself.
    stop_before: int = 0
    #: It is stopped in the middle of a save instead.
    cuts_save: bool = False
    #: What the run before it left, and what is added to the script's arguments for that.
    checkpoint: str = ""
    words: tuple[str, ...] = ()
    #: The steps before which it will save.
    saves: frozenset[int] = frozenset()
