"""What is observed on a rank and sent to the runner. No torch: all is plain data."""

from dataclasses import dataclass, field
from typing import Any

from fsdp_conformance.report.results import MemoryChart


@dataclass(frozen=True)
class Collective:
    """One collective that this rank issued: its kind, such as "all_gather", and its process group."""

    kind: str
    group: str
    ranks: tuple[int, ...]
    #: How many collectives this rank had issued on the group before, in this case.
    index: int
    dtype: str
    #: The size of the full data: a gather's output, a reduce-scatter's input.
    nbytes: int
    #: Issuing it did not make the rank wait.
    is_async: bool = field(default=False, compare=False)

    @property
    def scatters_sums(self) -> bool:
        """Whether it is one of the ways to give each rank its part of a sum."""
        return self.kind in ("reduce_scatter", "all_to_all", "reduce")

    @property
    def signature(self) -> tuple[str, int]:
        """What all members of the group must have in common."""
        sizes_may_differ = self.kind in ("all_to_all", "gather", "scatter", "barrier")
        return self.kind, 0 if sizes_may_differ else self.nbytes

    def __str__(self) -> str:
        members = ",".join(map(str, self.ranks)) if len(self.ranks) <= 8 else f"{len(self.ranks)} ranks"
        data = f" {self.nbytes} B {self.dtype}" if self.dtype else ""
        return f"#{self.index} {self.kind}{data} on [{members}]"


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
    #: A generated program has matched the oracle, and goes on to its other monitors.
    matched_oracle: bool = False


@dataclass(frozen=True)
class CoverageRequest:
    """For coverage.py on the ranks. Each adds a suffix of its own to `data_file`."""

    data_file: str
    #: Keywords of `Coverage`.
    options: dict[str, Any] = field(hash=False)
    config_file: str | None = None
