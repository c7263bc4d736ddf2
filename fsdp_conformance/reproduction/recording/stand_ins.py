"""Puts the script's short forms in the place of the harness's own steps, for the life of the process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import wraps
from typing import Any

import torch

from fsdp_conformance.devices.builtin import SimHooks
from fsdp_conformance.oracle.batch import Batch
from fsdp_conformance.oracle.plain import Arithmetic, Oracle
from fsdp_conformance.reproduction.recording import scripted, twin
from fsdp_conformance.reproduction.recording.recorder import Recorder
from fsdp_conformance.trial import drive, lockstep
from fsdp_conformance.trial.drive import Drive
from fsdp_conformance.trial.lockstep import Lockstep
from fsdp_conformance.trial.randomness import HostRandomness
from fsdp_conformance.trial.rank import Rank


def around(owner: object, *names: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces these methods by the decorated function, which gets the real one as its first argument."""

    def replace_one(name: str, function: Callable[..., Any]) -> None:
        real = getattr(owner, name)

        @wraps(real, assigned=("__name__",))
        def method(*args: Any, **kwargs: Any) -> Any:
            return function(real, *args, **kwargs)

        del method.__wrapped__  # or it would pass for the real one's file
        setattr(owner, name, method)

    def decorate(function: Callable[..., Any]) -> None:
        for name in names:
            replace_one(name, function)

    return decorate


def install_stand_ins(recorder: Recorder) -> None:
    vars(drive)["build"] = twin.build
    _replace_the_oracle(recorder)
    _count_steps(recorder)
    _shorten_data(recorder)

    @around(SimHooks, "record_races")
    def record_races(real: Any, hooks: SimHooks) -> Any:
        recording = real(hooks)
        return recording and recorder.block(recorder.writer.call(scripted.no_races, [], {}), recording)

    @around(Rank, "exchange")
    def exchange(real: Any, rank: Rank, value: Any) -> Any:
        if value is None and not recorder.is_paused:  # a barrier, as after a save
            recorder.calling(scripted.from_all_ranks)(None)
        return real(rank, value)

    @around(Rank, "shared_folder", "ready_adapter")
    def silently(real: Any, *args: Any) -> Any:
        with recorder.paused():
            return real(*args)


def _replace_the_oracle(recorder: Recorder) -> None:
    vars(lockstep)["can_share"] = lambda *_: False

    class Seeded(HostRandomness):
        """A script seeds a forward only if that draws random numbers. On `cpu` the twin draws the same."""

        @contextmanager
        def for_implementation(self, batch: Batch) -> Iterator[None]:
            with recorder.paused():
                batch.seed_host_generator()
            before = torch.get_rng_state()
            index = (
                None if recorder.is_paused else recorder.add(f"torch.manual_seed({batch.seed})", is_pure=True)
            )
            yield
            if index is not None and not torch.equal(before, torch.get_rng_state()):
                recorder.amend(index, is_pure=False)

        for_plain = for_exact = for_implementation

    vars(lockstep)["SharedRandomness"] = Seeded

    @around(Lockstep, "before_sharding")
    def before_sharding(real: Any, observer: Lockstep, workload: Any) -> None:
        def oracle(model: Any, ranks: int, arithmetic: Arithmetic, recipe: Any, prepare: Any) -> Oracle:
            is_exact = arithmetic == Arithmetic()
            with recorder.paused():
                made = (twin.Twin if is_exact else Oracle)(model, ranks, arithmetic, recipe, prepare)
            if isinstance(made, twin.Twin):
                with _as_plain(recorder):
                    made.begin(model, observer._drive.layout, recipe, prepare)
            return made

        vars(lockstep)["Oracle"] = oracle
        real(observer, workload)
        write = recorder.writer.write
        recorder.derive(
            observer.origin, lambda: f"{write(scripted.on_host)}({write(workload.model)}.state_dict())"
        )

    @around(twin.Twin, "load")
    def load(real: Any, self: twin.Twin, state: Any) -> None:
        """At the start it is given its own weights, unless the engine is to cast them."""
        with recorder.paused():
            is_own = not recorder.writer.variables.find(state) and not vars(self).get("has_begun")
        vars(self)["has_begun"] = True
        with recorder.paused() if is_own else nullcontext():
            real(self, state)

    @around(twin.Twin, "forward", "accumulate_by")
    def as_plain(real: Any, *args: Any) -> Any:
        with _as_plain(recorder):
            return real(*args)


@contextmanager
def _as_plain(recorder: Recorder) -> Iterator[None]:
    recorder.is_plain = True
    try:
        yield
    finally:
        recorder.is_plain = False


def _count_steps(recorder: Recorder) -> None:
    in_use: set[int] = set()
    stepped: list[bool] = []

    @around(Drive, "__init__")
    def start(real: Any, self: Drive, *args: Any, **kwargs: Any) -> None:
        if not in_use:
            recorder.context = replace(recorder.context, era=recorder.context.era + 1, step=0)
            stepped.clear()
        in_use.add(id(self))
        real(self, *args, **kwargs)

    @around(Drive, "close")
    def close(real: Any, self: Drive) -> None:
        in_use.discard(id(self))
        real(self)

    @around(Drive, "step")
    def step(real: Any, *args: Any, **kwargs: Any) -> Any:
        stepped.append(True)
        return real(*args, **kwargs)

    @around(Drive, "forward", "microbatch", "accumulate_by")
    def begin(real: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.context = replace(recorder.context, step=recorder.context.step + len(stepped))
        stepped.clear()
        return real(*args, **kwargs)


def _shorten_data(recorder: Recorder) -> None:
    @around(Drive, "_draw")
    def draw(real: Any, self: Drive, place: int, clock: int) -> Any:
        """A rank's script draws only its own batch, and only once."""
        if place != self.layout.place or recorder.is_paused:
            with recorder.paused():
                return real(self, place, clock)
        drawn = vars(self).setdefault("_recorded_batches", {})
        if clock not in drawn:
            drawn[clock] = real(self, place, clock)
        return drawn[clock]

    @around(Drive, "state", "gradients")
    def read(real: Any, self: Drive) -> Any:
        recorder.context = replace(recorder.context, is_read=True)
        try:
            return real(self)
        finally:
            recorder.context = replace(recorder.context, is_read=False)
