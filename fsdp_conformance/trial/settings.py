"""The choices of one run, as options or the ini file gave them."""

from dataclasses import dataclass

from fsdp_conformance.observe.records import CoverageRequest
from fsdp_conformance.spec.versions import NEWEST

DEFAULT_ADAPTER = "reference"
DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True)
class Settings:
    adapter: str = DEFAULT_ADAPTER
    device: str = "auto"
    backend: str | None = None
    #: Seconds for one case.
    timeout: float = DEFAULT_TIMEOUT
    seed: int = 0
    isolate: bool = False
    #: The user's own model, as `module:factory`.
    model: str | None = None
    #: Where the run's temporary folder goes; several nodes need a place that they share.
    scratch: str | None = None
    #: This run's part of the machine's devices, as (index, number of parts).
    device_share: tuple[int, int] = (0, 1)
    #: The version of the spec whose cases run.
    spec: int = NEWEST
    #: How many cases may run at once.
    jobs: int = 1
    #: 2 to run generated programs for all pairs of choices, 3 for all triples.
    strength: int = 2
    #: Choices that every generated program makes, as in "precision=bfloat16 mesh=four".
    given_choices: str = ""
    #: Whether a generated program that fails is shrunk, and covered again without its cause; and whether
    #: a case that gives a wrong number is run again, to find the lines that wrote it.
    shrinks: bool = True
    #: The causes that an expectations file names. They are tried before the programs that hold them.
    known_causes: tuple[str, ...] = ()
    #: Files of the implementation that run with another text, as (path, text).
    changed_files: tuple[tuple[str, str], ...] = ()
    #: Open a debugger on a rank that raises.
    post_mortem: bool = False
    coverage: CoverageRequest | None = None
    #: For ranks that share a device, in place of the device's choice.
    shared_backend: str | None = None
