"""What a `Drive` tells about its training to whatever follows it, such as the oracle."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.oracle.batch import Batch
from fsdp_conformance.oracle.plain import Passes
from fsdp_conformance.oracle.workload import Loss, Workload

#: Draws what each rank of the mesh got. That takes time and memory, so only an observer that needs it asks.
Batches = Callable[[], list[Batch]]


@dataclass
class Forward:
    """One forward that has run. Hand it to `backward`."""

    output: Any
    loss: Tensor | None
    batch: Batch
    #: The same forward in each oracle.
    oracles: list[Passes] = field(default_factory=list)


class Observer:
    """Sees nothing. A subclass overrides the events that it follows."""

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Its own, to which a loop must do whatever it does to the implementation's."""
        return []

    def before_sharding(self, workload: Workload) -> None:
        """The model as every rank built it."""

    def seeded_for(self, batch: Batch) -> AbstractContextManager[None]:
        """A context around the implementation's forward."""
        batch.seed_host_generator()
        return nullcontext()

    def after_forward(
        self, result: Forward, batches: Batches, loss: Loss, method: str | None, input_grad: bool
    ) -> None:
        """The output, before a loss is computed from it."""

    def after_backward(self, forwards: Sequence[Forward], retain_graph: bool) -> None:
        pass

    def after_passes(self, passes: Callable[..., object], batches: Batches) -> None:
        pass

    def step(self, update: Callable[[], Any]) -> Any:
        """Call `update`, which makes the implementation's step, and return its result."""
        return update()

    def after_zero_grad(self, set_to_none: bool) -> None:
        pass

    def after_set_training(self, mode: bool) -> None:
        pass

    def after_set_requires_grad(self, name: str, requires_grad: bool) -> None:
        pass

    def loading(self, state: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """A context in which the implementation is given `state`."""
        return nullcontext()

    # A loop calls these where its program reads. A read waits for the device, which disturbs a measurement.

    def look_at_weights(self) -> Mapping[str, Tensor]:
        """Returns the full state, if it read it."""
        return {}

    def look_at_gradients(self) -> None:
        pass

    def look_at_input_gradients(self, forward: Forward) -> None:
        pass


def total(losses: Sequence[Tensor | None]) -> Tensor:
    present = [loss for loss in losses if loss is not None]
    return sum(present[1:], present[0])
