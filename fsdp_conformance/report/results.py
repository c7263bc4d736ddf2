"""The one result model. These classes give `report.json` its encoding, its validation and its schema."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from fsdp_conformance.spec.clause import Level
from fsdp_conformance.spec.difference import Difference, Measure
from fsdp_conformance.spec.verdicts import Verdict

SCHEMA_VERSION = 1

Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Bytes = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


@dataclass
class MemoryChart:
    """Bytes over time, and the bound that they had to stay under."""

    title: str
    labels: list[str]
    values: list[Bytes]
    bound: Bytes


@dataclass
class RankReport:
    """What one rank had to say. In a case's `ranks`, the root cause comes first."""

    rank: int
    state: str  # "passed", "raised", "skipped", "died", "hung" or "stopped"
    traceback: str = ""  # the exception, or the stack of a rank that hung or died
    output: str = ""
    warnings: list[str] = field(default_factory=list)
    collectives: list[str] = field(default_factory=list)  # the last few, oldest first


@dataclass
class Cause:
    """The fewest choices of a generated program with which it still fails, or is refused."""

    choices: list[str]  # "recompute=reentrant", "route=twice"; none if the simplest program fails
    verdict: Verdict
    message: str
    silent: bool | None = None
    declared: bool = False
    difference: Difference | None = None
    #: The reason of the entry in the expectations file that allows it.
    expected_reason: str = ""
    #: These five are as in `CaseResult`.
    where: str = ""
    features: list[str] = field(default_factory=list)
    misuse: str = ""
    world_size: int = 0
    trail: list[str] = field(default_factory=list)


@dataclass
class Pairs:
    """What became of the pairs of a generated program's choices. Those that are not listed were judged."""

    declined: list[str]  # not claimed, refused, or not possible on this device
    hidden: list[str]  # by a failure
    choices: list[str]


@dataclass
class CaseResult:
    """The outcome of one case."""

    id: str  # "suites/test_uneven.py::TestUneven::test_x", the same in a checkout and installed
    suite: str  # empty for a case outside any suite
    clauses: list[str]
    verdict: Verdict
    seconds: Seconds
    message: str = ""  # why the verdict is not `pass`
    world_size: int = 0
    #: The features that the case needed; for `unsupported`, only those that were missing.
    features: list[str] = field(default_factory=list)
    ranks: list[RankReport] = field(default_factory=list)
    difference: Difference | None = None
    chart: MemoryChart | None = None
    #: The largest error ÷ tolerance of the case's numeric comparisons; a pass stays at or under 1.
    margin: Measure | None = None
    #: Whether its ranks outnumbered the devices.
    devices_shared: bool = False
    #: For `not-run`: the number of accelerator devices with which it would have run.
    devices_needed: int = 0
    repeat: str = ""  # a shell command
    #: The verdicts that the expectations file allows, and its reason; empty when it has no entry.
    expected: list[Verdict] = field(default_factory=list)
    expected_reason: str = ""
    #: For `refused`: whether the adapter or the expectations declare the exception as a refusal.
    declared: bool = False
    #: For `fail` and `warn`: whether the result was wrong with no error. Null in the first release's reports.
    silent: bool | None = None
    #: For a generated program. The fields above describe the first cause.
    causes: list[Cause] = field(default_factory=list)
    pairs: Pairs | None = None
    #: For `not-run`: the checked script has no such thing, or only `sim` can judge it. The gate excuses it.
    is_inapplicable: bool = False
    #: For an exception or a hang: the innermost line of the engine in its stack, as "path:line in function".
    where: str = ""
    #: From the expectations: what the engine's manual says against doing what the case does.
    misuse: str = ""
    #: For `fail`: those of its `features` without which it fails in the same way.
    needless: list[str] = field(default_factory=list)
    #: Like `where`: the engine's other functions that ran just before the exception, the latest first.
    trail: list[str] = field(default_factory=list)


@dataclass
class ClauseInfo:
    """A clause as it stood in the run, so that a report can be read without the spec of its day."""

    id: str
    text: str
    reason: str
    level: Level
    profile: str


@dataclass
class RunInfo:
    """What was run, and where."""

    implementation: str  # the adapter's name
    implementation_version: str
    features: list[str]  # what the adapter claims
    versions: dict[str, str]  # "python", "torch", "fsdp-conformance" and the adapter's libraries
    spec_version: str
    device: str  # the type: "cpu", "sim", "cuda", ...
    device_requested: str  # "auto" or a type
    device_reason: str
    device_name: str
    device_count: int  # over all nodes
    backend: str
    seed: int
    started: str  # ISO 8601, UTC
    seconds: Seconds = 0.0
    nodes: int = 1
    #: Whether some case had more ranks than there are devices, and the backend that it then used.
    devices_shared: bool = False
    shared_backend: str = ""
    cuda_redirected: bool = False
    #: The device has no race checker, so delays were injected. They miss some races.
    delays_find_races: bool = False
    isolated: bool = False
    #: How the run was narrowed ("-k uneven", "--fsdp-suite tied", a path); empty for a full run.
    selection: list[str] = field(default_factory=list)
    #: Why the run ended early (Ctrl-C, -x, a lost node); empty if it finished.
    interrupted: str = ""
    expectations: str = ""  # the path given to --fsdp-expect
    #: How many choices of generated programs were made to meet: 2 for pairs, 3 for triples.
    strength: int = 2
    model: str = ""  # what --fsdp-model named
    given_choices: str = ""  # what --fsdp-with fixed
    #: A digest of the implementation's source. Empty in the reports of releases before 0.3.
    source: str = ""
    #: The names and arguments in the installed torch's FSDP that no described release has.
    undescribed_api: list[str] = field(default_factory=list)
    #: For a report of `check`: its command line, and what it saw and measured, in words.
    script: str = ""
    checked: dict[str, str] = field(default_factory=dict)
    costs: dict[str, str] = field(default_factory=dict)
    #: The limits that the adapter declares.
    limits: list[str] = field(default_factory=list)


@dataclass
class Report:
    """The results of one run. Readers ignore keys that they do not know; any other change raises `schema`."""

    run: RunInfo
    cases: list[CaseResult]
    clauses: list[ClauseInfo]
    #: Every case of the installed suites, selected or not, with its clause ids: what `gate` demands.
    catalog: dict[str, list[str]]
    schema: Annotated[int, Meta(ge=1, le=SCHEMA_VERSION)] = SCHEMA_VERSION
    #: Like `catalog`, for the installed cases of a newer spec, a greater strength or another torch.
    newer_cases: dict[str, list[str]] = field(default_factory=dict)
    #: The ids of the user's own cases and of those on the user's own model, run or deselected.
    own: list[str] = field(default_factory=list)
