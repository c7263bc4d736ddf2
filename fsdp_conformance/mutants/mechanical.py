"""Faults that nobody chose: a seeded sample of the changes that `operators.py` can make to the engine."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import tomlkit

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.errors import SetupError
from fsdp_conformance.mutants.bench import CATCHES, Bench, breadth_first
from fsdp_conformance.mutants.operators import Change, changes_in
from fsdp_conformance.mutants.patch import engine_file
from fsdp_conformance.report.files import read_text, write_text

PREFIX = "mechanical_"
_STATE_FORMAT = 1

#: The suites that are likeliest to notice a change to a file. They only decide what runs first.
_NEAREST_SUITES = {
    "backward.py": ("autograd", "control_flow", "recompute", "logging", "memory", "communication"),
    "checkpoint.py": ("checkpoint", "hybrid"),
    "clipping.py": ("clipping", "hybrid"),
    "composable.py": ("state_api", "accumulation"),
    "containers.py": ("autograd", "precision"),
    "forward.py": ("control_flow", "precision", "logging", "communication", "memory"),
    "dtensors.py": ("dtensors",),
    "extensions.py": ("extensions",),
    "fsdp/composable.py": ("state_api", "unit_lists", "controls"),
    "fsdp/fully_sharded_data_parallel.py": ("wrapper_options", "auto_wrap"),
    "fsdp/meshes.py": ("dtensors",),
    "fsdp/module.py": ("controls", "transport"),
    "fsdp/optimizer_states.py": ("wrapper_state",),
    "fsdp/state_types.py": ("wrapper_state",),
    "gather.py": ("uneven", "precision", "streams"),
    "hints.py": ("state_api",),
    "initialization.py": ("initialization", "tied"),
    "layout.py": ("uneven", "hybrid"),
    "log.py": ("logging",),
    "module.py": ("checkpoint", "initialization", "clipping", "autograd"),
    "optimizer_state.py": ("optimizer", "checkpoint"),
    "order.py": ("control_flow",),
    "piece.py": ("checkpoint",),
    "reduce.py": ("precision", "control_flow", "cpu_offload", "streams"),
    "scaler.py": ("precision", "auto_wrap"),
    "schedule.py": ("streams", "control_flow", "communication"),
    "shard.py": ("accumulation", "cpu_offload", "initialization", "sharding"),
    "state.py": ("checkpoint", "optimizer"),
    "streams.py": ("streams",),
    "summon.py": ("summon",),
    "topology.py": ("hybrid", "logging", "auto_wrap"),
    "tree.py": ("initialization", "tied", "auto_wrap", "precision"),
    "unit.py": ("accumulation", "frozen", "control_flow", "memory"),
    "wrapper.py": ("auto_wrap", "summon"),
    "wrapper_options.py": ("auto_wrap", "summon"),
    "wrapping.py": ("auto_wrap",),
}


@cache
def all_changes() -> dict[str, Change]:
    """By a name that depends on the change and not on its line, and so outlasts other edits."""
    changes, seen = {}, Counter[str]()
    root = engine_file("")
    for path in sorted(root.rglob("*.py")):
        if path.name == "minimal.py":  # an engine of its own
            continue
        for change in changes_in(path.relative_to(root).as_posix(), path.read_text(encoding="utf-8")):
            key = f"{change.file} {change.function} {change.old} {change.new}"
            seen[key] += 1
            changes[PREFIX + _digest(f"{key} {seen[key]}")[:8]] = change
    return changes


def mutated_sources(name: str) -> dict[str, str]:
    change = all_changes()[name]
    return {change.file: change.apply(engine_file(change.file).read_text(encoding="utf-8"))}


def sample(size: int, seed: int) -> list[str]:
    return sorted(all_changes(), key=lambda name: _digest(f"{seed} {name}"))[:size]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def explanations() -> dict[str, tuple[str, str]]:
    """For each change that no case should catch, its outcome and the reason."""
    tables = tomlkit.parse(Path(__file__).with_name("explained.toml").read_text(encoding="utf-8")).unwrap()
    return {name: (outcome, why) for outcome, table in tables.items() for name, why in table.items()}


@dataclass
class Attempt:
    """How far the suites have got with one change."""

    caught_by: str = ""
    passed: list[str] = field(default_factory=list)

    def outcome(self, name: str, cases: Sequence[Case]) -> str:
        if self.caught_by:
            return "caught"
        if name in explanations():
            return explanations()[name][0]
        return "survived" if {case.id for case in cases} <= set(self.passed) else "undecided"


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
