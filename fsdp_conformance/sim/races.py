"""What the race checker reports."""

import enum
from dataclasses import dataclass, field


class RaceKind(enum.Enum):
    MISSING_WAIT = "missing wait"
    REUSE = "reuse of freed memory"
    HOST_ACCESS = "host access"


@dataclass(frozen=True)
class Operation:
    op: str
    """The operator, such as "aten::copy_"."""
    stream: str
    """Where it ran: "the host", "the default stream of sim:0", "stream 3 of sim:0"."""
    source: str
    """The Python line that launched it: "path:line in function"."""
    writes: bool

    def __str__(self) -> str:
        return f"{self.op} {'writes' if self.writes else 'reads'} on {self.stream}, at {self.source}"


_EXPLANATIONS = {
    RaceKind.MISSING_WAIT: (
        "two streams use the same memory, and nothing makes the second wait for the first",
        "Make the second stream wait, with wait_stream, wait_event or Work.wait.",
    ),
    RaceKind.REUSE: (
        "a tensor was freed while the first operation could still be running, and the allocator may give "
        "its memory to the tensor that the second one writes",
        "Call record_stream on the first tensor, keep it until the stream that allocated it has waited, "
        "or make the second stream wait.",
    ),
    RaceKind.HOST_ACCESS: (
        "the host uses pinned memory while a copy may still be in flight",
        "Synchronize the copy's stream, or an event recorded after the copy, first.",
    ),
}


@dataclass(frozen=True)
class Race:
    """Two operations that a real device may run in either order, or at once, with different results."""

    kind: RaceKind
    first: Operation
    second: Operation
    moment: int = field(default=0, compare=False)
    """What the `clock` of `record_races` showed at the second operation."""

    def __str__(self) -> str:
        problem, remedy = _EXPLANATIONS[self.kind]
        return f"{self.kind.value}: {problem}.\n  first:  {self.first}\n  second: {self.second}\n{remedy}"


@dataclass
class RaceReport:
    races: list[Race] = field(default_factory=list)
    """One for each kind and pair of source lines, in the order in which they first happened."""
    accesses: int = 0
    """How many reads and writes of device or pinned memory were checked."""
    streams: int = 0
    """How many streams made them. The host is not counted."""
