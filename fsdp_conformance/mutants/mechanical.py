"""Faults that nobody chose: a seeded sample of the changes that `operators.py` can make to the engine."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.errors import SetupError
from fsdp_conformance.mutants.bench import CATCHES, Bench, breadth_first
from fsdp_conformance.mutants.operators import Change, changes_in, named, shuffled
from fsdp_conformance.mutants.patch import engine_file
from fsdp_conformance.report.files import read_text, write_text

PREFIX = "mechanical_"
_STATE_FORMAT = 1
_OWN_REASONS = Path(__file__).with_name("explained.toml")
_EXPLAINED = ("equivalent", "unspecified")

#: The suites that are likeliest to notice a change to a file. They only decide what runs first.
_NEAREST_SUITES = {
    "core/backward.py": ("autograd", "control_flow", "recompute", "logging", "memory", "communication"),
    "core/clipping.py": ("clipping", "hybrid"),
    "core/containers.py": ("autograd", "precision"),
    "core/dtensors.py": ("dtensors",),
    "core/extensions.py": ("extensions",),
    "core/forward.py": ("control_flow", "precision", "logging", "communication", "memory"),
    "core/gather.py": ("uneven", "precision", "streams"),
    "core/initialization.py": ("initialization", "tied"),
    "core/layout.py": ("uneven", "hybrid"),
    "core/log.py": ("logging",),
    "core/module.py": ("checkpoint", "initialization", "clipping", "autograd"),
    "core/order.py": ("control_flow",),
    "core/reduce.py": ("precision", "control_flow", "cpu_offload", "streams"),
    "core/schedule.py": ("streams", "control_flow", "communication"),
    "core/shard.py": ("accumulation", "cpu_offload", "initialization", "sharding"),
    "core/streams.py": ("streams",),
    "core/topology.py": ("hybrid", "logging", "auto_wrap"),
    "core/tree.py": ("initialization", "tied", "auto_wrap", "precision"),
    "core/unit.py": ("accumulation", "frozen", "control_flow", "memory"),
    "fsdp1/arguments.py": ("auto_wrap", "summon"),
    "fsdp1/optimizer_states.py": ("wrapper_state",),
    "fsdp1/scaler.py": ("precision", "auto_wrap"),
    "fsdp1/state_types.py": ("wrapper_state",),
    "fsdp1/summon.py": ("summon",),
    "fsdp1/wrapper.py": ("wrapper_options", "auto_wrap", "summon"),
    "fsdp1/wrapping.py": ("auto_wrap",),
    "fsdp2/composable.py": ("state_api", "unit_lists", "controls", "modes"),
    "fsdp2/meshes.py": ("dtensors",),
    "fsdp2/module.py": ("state_api", "accumulation", "controls", "modes", "transport"),
    "state/checkpoint.py": ("checkpoint", "hybrid"),
    "state/model.py": ("checkpoint", "optimizer"),
    "state/optimizer.py": ("optimizer", "checkpoint"),
    "state/piece.py": ("checkpoint",),
}


@cache
def all_changes() -> dict[str, Change]:
    root = engine_file("")
    paths = [path for path in sorted(root.rglob("*.py")) if path.name != "minimal.py"]  # an engine of its own
    texts = {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    return named((change for file, text in texts.items() for change in changes_in(file, text)), PREFIX)


def mutated_sources(name: str) -> dict[str, str]:
    change = all_changes()[name]
    return {change.file: change.apply(engine_file(change.file).read_text(encoding="utf-8"))}


def sample(size: int, seed: int) -> list[str]:
    return shuffled(all_changes(), seed)[:size]


@cache
def explanations(file: Path = _OWN_REASONS) -> dict[str, tuple[str, str]]:
    """For each change that no case should catch, its outcome and the reason."""
    try:
        tables = tomlkit.parse(read_text(file, "file of reasons", 1 << 20)).unwrap()
    except TOMLKitError as error:
        raise SetupError(f"{file} is not TOML: {error}") from None
    for outcome, table in tables.items():
        is_table = isinstance(table, dict) and all(isinstance(w, str) and w.strip() for w in table.values())
        if outcome not in _EXPLAINED or not is_table:
            raise SetupError(
                f'{file}, at {outcome!r}: write NAME = "reason" under [equivalent] or [unspecified].'
            )
    return {name: (outcome, why) for outcome, table in tables.items() for name, why in table.items()}


@dataclass
class Attempt:
    """How far the suites have got with one change."""

    caught_by: str = ""
    passed: list[str] = field(default_factory=list)

    def outcome(self, case_ids: Iterable[str], explained: str = "") -> str:
        """A reason counts only once the change has passed all its cases."""
        if self.caught_by:
            return "caught"
        return (explained or "survived") if set(case_ids) <= set(self.passed) else "undecided"


def pursue(bench: Bench, name: str, attempt: Attempt, cases: Sequence[Case], seconds: float) -> None:
    """Run the cases that the change has not passed yet, until one fails or the time is up."""
    deadline, passed = time.monotonic() + seconds, set(attempt.passed)
    for case in _likeliest_first(all_changes()[name], cases):
        if case.id in passed:
            continue
        try:
            verdict = bench.run(f"{__package__}:{name}", case).verdict
        except SetupError:  # The engine does not load, which no case has found out.
            return
        if verdict in CATCHES and bench.unmutated_passes(case):
            attempt.caught_by = f"{case.id} ({verdict})"
            return
        attempt.passed.append(case.id)
        if time.monotonic() > deadline:
            return


def _likeliest_first(change: Change, cases: Sequence[Case]) -> list[Case]:
    nearest = _NEAREST_SUITES.get(change.file, ("parity",))
    return sorted(breadth_first(cases), key=lambda case: case.suite not in nearest)


def load_attempts(path: Path) -> dict[str, Attempt]:
    if not path.exists():
        return {}
    try:
        state = json.loads(read_text(path, "state file", 1 << 28))
        if state["format"] != _STATE_FORMAT:
            raise ValueError(f"its format is {state['format']}, not {_STATE_FORMAT}")
        return {name: Attempt(**fields) for name, fields in state["attempts"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(
            f"{path} is not the state of a mutation run ({error}). Delete it to start anew."
        ) from None


def save_attempts(path: Path, attempts: dict[str, Attempt]) -> None:
    state = {"format": _STATE_FORMAT, "attempts": {name: asdict(a) for name, a in attempts.items()}}
    write_text(path, json.dumps(state))
