"""Saves a trial in any of the ways an adapter offers, and takes a trial back to such a point."""

import copy
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fsdp_conformance.oracle.batch import map_tensors
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.trial.phases import Phase, during
from fsdp_conformance.trial.trial import Trial


class Format(Enum):
    """The ways in which a `Checkpoint` can save a trial, named by the methods of `Sharded`."""

    #: `full_state` alone; the optimizer goes on as it is.
    FULL = "full"
    #: `full_state` and `full_optimizer_state`.
    FULL_WITH_OPTIMIZER = "full_with_optimizer"
    #: `local_state`; the optimizer goes on as it is.
    LOCAL = "local"
    #: `save` to a folder.
    SHARDED = "sharded"
    #: `start_save` to a folder. What it leaves to other threads is held back until `finish`.
    BACKGROUND = "background"


_FEATURES = {
    Format.FULL: (Feature.LOAD_STATE,),
    Format.FULL_WITH_OPTIMIZER: (Feature.LOAD_STATE, Feature.OPTIMIZER_STATE),
    Format.LOCAL: (Feature.LOCAL_STATE,),
    Format.SHARDED: (Feature.SHARDED_CHECKPOINT,),
    Format.BACKGROUND: (Feature.ASYNC_SAVE,),
}
_ON_DISK = (Format.SHARDED, Format.BACKGROUND)
#: For a save that waits for a thread of its own before it returns.
_LONGEST_HOLD_SECONDS = 10.0


@dataclass(frozen=True)
class Checkpoint:
    """A saved point of a trial. Make it with `Checkpoint.of`, and go back to it with `restore`."""

    format: Format
    #: What the implementation saved, besides the full state.
    payload: Any
    state: dict[str, Tensor]
    oracle_optimizers: list[dict[str, Any]]
    clock: int
    #: Waits for a save in the background. `restore` calls it.
    finish: Callable[[], object] | None = None

    @classmethod
    def of(cls, trial: Trial, format: Format) -> "Checkpoint":
        """Save `trial` in `format`, and check that its weights are right."""
        trial.rank.require(*_FEATURES[format])
        payload: Any = None
        finish = None
        if format is Format.SHARDED:
            payload = trial.rank.shared_folder(trial.layout.members)
            trial.sharded.save(payload)
            trial.rank.exchange(None)
        elif format is Format.BACKGROUND:
            payload = trial.rank.shared_folder(trial.layout.members)
            finish = _start_held_save(trial, payload)
        elif format is Format.LOCAL:
            payload = trial.sharded.local_state()
        elif format is Format.FULL_WITH_OPTIMIZER:
            payload = optimizer_state(trial)
        with nullcontext() if format in (Format.FULL, Format.FULL_WITH_OPTIMIZER) else during(Phase.READING):
            state = trial.state()
        trial.check_weights(state)
        optimizers = [oracle.optimizer_state() for oracle in trial.oracles]
        return cls(format, payload, state, optimizers, trial.clock, finish)

    def restore(self, trial: Trial) -> None:
        """Load into the implementation, and take the oracles and the batches back to the same point."""
        if self.finish:
            self.finish()
        with trial.loading(self.state):
            if self.format in _ON_DISK:
                trial.sharded.load(self.payload)
            elif self.format is Format.LOCAL:
                trial.sharded.load_local_state(self.payload)
            else:
                trial.sharded.load_full_state(copy.deepcopy(self.state))
        if self.format is Format.FULL_WITH_OPTIMIZER:
            trial.sharded.load_full_optimizer_state(copy.deepcopy(self.payload))
        trial.clock = self.clock
        if self.format in (*_ON_DISK, Format.FULL_WITH_OPTIMIZER):
            for oracle, state in zip(trial.oracles, self.oracle_optimizers, strict=True):
                oracle.load_optimizer_state(state)


def _start_held_save(trial: Trial, folder: Path) -> Callable[[], None]:
    """A small model is written at once, which would hide a save that reads the live tensors."""
    released, run = threading.Event(), threading.Thread.run

    def run_late(thread: threading.Thread) -> None:
        released.wait(_LONGEST_HOLD_SECONDS)
        run(thread)

    def start_late(thread: threading.Thread) -> None:
        thread.run = partial(run_late, thread) if type(thread).run is run else thread.run  # type: ignore[method-assign]
        start(thread)

    start = threading.Thread.start
    with mock.patch.object(threading.Thread, "start", start_late):
        wait = trial.sharded.start_save(folder)
    rank = trial.rank

    @cache
    def finish() -> None:
        released.set()
        wait()
        rank.exchange(None)

    return finish


def optimizer_state(trial: Trial) -> dict[str, Any]:
    """The first rank's full optimizer state, on the CPU, on every rank."""
    trial.rank.require(Feature.OPTIMIZER_STATE)
    own = map_tensors(lambda t: t.detach().to("cpu", copy=True), dict(trial.sharded.full_optimizer_state()))
    first = trial.layout.members[0]
    return trial.rank.exchange(own if trial.rank.index == first else {})[first]


def check_optimizer_state(trial: Trial) -> None:
    """Compare each kind of per-parameter state (momentum, averages, step counts) with the oracle's."""
    found = optimizer_state(trial).get("state", {})
    plain, exact = (
        {name: oracle.optimizer.state[p] for name, p in oracle.masters.items() if p in oracle.optimizer.state}
        for oracle in trial.oracles
    )
    for kind in sorted({kind for state in exact.values() for kind in state}):
        sets = [
            {
                name: torch.as_tensor(state[kind])
                for name, state in states.items()
                if state.get(kind) is not None
            }
            for states in (found, plain, exact)
        ]
        trial.compare.close(
            f"optimizer's {kind} for", sets[0], sets[1], sets[2], trial.observer.coarsest_dtype
        )
