"""`--fsdp-changed`: which cases have been settled by earlier runs of the code as it is now.

Every run leaves a record of that beside its report. It is only a cache: without it, every case runs.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fsdp_conformance.imports.footprint import UNKNOWN, Footprint, state_on_disk, unchanged_functions
from fsdp_conformance.report.files import write_text
from fsdp_conformance.report.results import RunInfo
from fsdp_conformance.trial.settings import Settings

RECORD = "code.json"
_FORMAT = 1


@dataclass
class _Stored:
    format: int
    conditions: str
    common: Footprint
    functions: list[str]
    #: For each case, in hexadecimal, a bit for each of `functions` that it ran.
    cases: dict[str, str]
    failed: set[str]


def conditions_of(run: RunInfo, settings: Settings) -> str:
    """All that decides a verdict beside the code: the options, the device and the expectations."""
    expected = run.expectations and (run.expectations, state_on_disk(run.expectations))
    machine = run.versions, run.device, run.device_name, run.device_count, run.backend
    options = run.seed, run.model, run.given_choices, run.strength, settings.timeout, settings.isolate
    return repr((settings.adapter, settings.shared_backend, run.features, machine, options, expected))


@dataclass
class Record:
    conditions: str
    #: What every case rests on: all imports, and the functions that ran in them.
    common: Footprint = field(default_factory=Footprint)
    #: The cases that came out as expected, with the functions that each ran.
    settled: dict[str, frozenset[str]] = field(default_factory=dict)
    #: The cases that did not, when they last ran.
    failed: set[str] = field(default_factory=set)

    @classmethod
    def still_valid(cls, folder: Path, conditions: str) -> "Record":
        """What is stored in `folder`, without the cases that ran code which has changed since."""
        try:
            stored = msgspec.json.decode((folder / RECORD).read_bytes(), type=_Stored)
            masks = {case_id: int(mask, 16) for case_id, mask in stored.cases.items()}
        except (OSError, ValueError, msgspec.MsgspecError):
            return cls(conditions)
        is_alike = (stored.format, stored.conditions) == (_FORMAT, conditions)
        if not is_alike or (present := unchanged_functions(stored.common)) is None:
            return cls(conditions, failed=stored.failed)
        changed = sum(1 << bit for bit, name in enumerate(stored.functions) if name not in present)
        settled = {
            case_id: frozenset(name for bit, name in enumerate(stored.functions) if mask >> bit & 1)
            for case_id, mask in masks.items()
            if not mask & changed
        }
        return cls(conditions, stored.common, settled, stored.failed)

    def add(self, case_id: str, functions: Iterable[str], *, is_as_expected: bool) -> None:
        if is_as_expected:
            self.settled[case_id] = frozenset(functions)
            self.failed.discard(case_id)
        else:
            self.failed.add(case_id)
            self.settled.pop(case_id, None)

    def write(self, folder: Path) -> None:
        present = unchanged_functions(self.common)  # Empty for an engine that is an installed package.
        everything = frozenset({UNKNOWN}) if present is None else present
        settled = {name: everything if UNKNOWN in ran else ran for name, ran in self.settled.items()}
        bits = {name: 1 << bit for bit, name in enumerate(sorted(set().union(*settled.values())))}
        masks = {case_id: f"{sum(map(bits.__getitem__, ran)):x}" for case_id, ran in settled.items()}
        stored = _Stored(_FORMAT, self.conditions, self.common, list(bits), masks, self.failed)
        write_text(folder / RECORD, msgspec.json.encode(stored).decode())
