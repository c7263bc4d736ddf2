"""One run of a case on its ranks, as the runner heard it. No torch: all is plain data."""

from collections import defaultdict
from dataclasses import dataclass, field

from fsdp_conformance.imports.footprint import UNKNOWN, Footprint
from fsdp_conformance.observe.records import Collective, Notes
from fsdp_conformance.spec.difference import Difference
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.phases import Phase

COULD_NOT_START = "the rank could not start"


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
    #: The adapter declares it as a refusal.
    declared: bool = False
    #: An accident, such as a name that does not exist or a read of freed storage. Nobody refuses that way.
    is_slip: bool = False
    phase: Phase | None = None
    #: A check found a wrong result, where the implementation raised nothing.
    silent: bool = False
    #: The exception's class and its bases, as `module.name`.
    types: tuple[str, ...] = ()
    #: The innermost line of the engine that it passed.
    where: str = ""
    #: In a traced run, the engine's other functions that ran just before.
    trail: tuple[str, ...] = ()


@dataclass(frozen=True)
class NewGroup:
    """A process group whose members have yet to connect. They find each other by its name."""

    name: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class RankStatus:
    """Where a rank is: sent while a case takes long, and when the rank has finished it."""

    rank: int
    finished: bool
    counts: dict[str, int]
    recent: tuple[Collective, ...]
    notes: Notes
    stack: str = ""
    #: The innermost line of the engine in that stack.
    where: str = ""
    #: A wait that `counts` cannot show: "send", "recv", or a threaded rank's "collective".
    blocked_in: str = ""
    #: The group that it sleeps in the making of.
    joining: NewGroup | None = None
    #: Its stack shows it waiting for communication, which an asynchronous collective alone does not.
    is_waiting: bool = False
    #: The case left the process unfit for another.
    spent: bool = False
    #: Once it has finished: the code that it ran.
    footprint: Footprint = field(default_factory=Footprint)


@dataclass(frozen=True)
class Death:
    rank: int
    code: int


@dataclass
class Attempt:
    """Everything heard from the ranks during one job."""

    ranks: list[int]
    #: In order of arrival.
    events: list[Raised | Death] = field(default_factory=list)
    statuses: dict[int, RankStatus] = field(default_factory=dict)
    outputs: dict[int, str] = field(default_factory=lambda: defaultdict(str))
    #: Why the runner stopped waiting for ranks that were still running.
    hang: str = ""
    deadlocked: bool = False
    #: Some worker had not joined its process group, so the case had not begun.
    never_started: bool = False
    seconds: float = 0.0

    @property
    def functions(self) -> frozenset[str]:
        """The marks of those that ran on any rank."""
        said = [status.footprint.functions for status in self.statuses.values() if status.finished]
        return frozenset().union(*said) if said else frozenset({UNKNOWN})

    @property
    def features(self) -> frozenset[str]:
        """Those that any rank used."""
        return frozenset().union(*(status.notes.features for status in self.statuses.values()))

    @property
    def unfinished(self) -> list[int]:
        over = {event.rank for event in self.events if isinstance(event, Death)}
        over |= {rank for rank, status in self.statuses.items() if status.finished}
        return [rank for rank in self.ranks if rank not in over]
