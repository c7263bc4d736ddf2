"""Keeps a trial's three models on the same random numbers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fsdp_conformance.oracle.batch import Batch
from fsdp_conformance.oracle.random_draws import DrawRecorder, Replayer, Usage, seeded, unshared_randomness
from fsdp_conformance.spec.errors import Mismatch


class SharedRandomness:
    """Watching operators is slow, so it starts when the implementation's forward first draws a number."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._replayer: Replayer | None = None
        self._implementation = Usage()
        #: Of the oracle on the device, by each batch's seed.
        self._plain: dict[int, Usage] = {}

    @contextmanager
    def for_implementation(self, batch: Batch) -> Iterator[None]:
        self._plain.clear()
        with seeded(batch, self._device) as self._implementation:
            yield
        if self._implementation.drew and self._replayer is None:
            self._replayer = Replayer()

    @contextmanager
    def for_plain(self, batch: Batch) -> Iterator[None]:
        recorder = (
            nullcontext() if self._replayer is None else DrawRecorder(self._device, self._replayer.draws)
        )
        with seeded(batch, self._device) as usage, recorder:
            yield
        self._plain[batch.seed] = usage
        if usage.on_device and self._replayer is None:
            raise unshared_randomness("it draws numbers for some ranks' batches only")

    @contextmanager
    def for_exact(self, batch: Batch) -> Iterator[None]:
        batch.seed_host_generator()
        with self.replaying():
            yield

    def replaying(self) -> AbstractContextManager[object]:
        return self._replayer or nullcontext()

    @contextmanager
    def comparing_outputs(self, batch: Batch) -> Iterator[None]:
        if self._replayer is not None and self._replayer.draws:
            raise unshared_randomness("in float64 on the CPU it draws fewer numbers than on the device")
        try:
            yield
        except Mismatch:
            plain = self._plain[batch.seed]
            if plain.drew and plain.states_after != self._implementation.states_after:
                raise unshared_randomness(
                    "the sharded model draws more or fewer numbers than the plain one"
                ) from None
            raise


class HostRandomness(SharedRandomness):
    """For ranks that are threads. They share the generators, so nothing can be read from those."""

    @contextmanager
    def for_implementation(self, batch: Batch) -> Iterator[None]:
        batch.seed_host_generator()
        yield

    for_plain = for_implementation

    @contextmanager
    def comparing_outputs(self, batch: Batch) -> Iterator[None]:
        yield
