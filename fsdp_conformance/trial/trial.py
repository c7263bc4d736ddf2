"""A drive with the oracle as its observer, and the comparisons that a case can ask for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.oracle.batch import Batch
from fsdp_conformance.oracle.plain import Oracle
from fsdp_conformance.oracle.workload import ModelFactory
from fsdp_conformance.spec.errors import NotRun
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.trial.drive import Drive
from fsdp_conformance.trial.lockstep import Lockstep
from fsdp_conformance.trial.observer import Forward
from fsdp_conformance.trial.phases import Phase, during
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.setup import Setup


class Trial(Drive):
    """An implementation and the oracle, trained in lockstep.

    Every forward's output is compared at once; gradients and weights when the case asks.

    A case gets one from `FSDPTest.start`. The arguments are those of `Drive`, and the observer is the oracle.
    """

    observer: Lockstep

    def __init__(
        self, rank: Rank, factory: ModelFactory, setup: Setup, adapter: Adapter | None = None
    ) -> None:
        super().__init__(rank, factory, setup, adapter, Lockstep(self, rank))
        self.observer.after_sharding()
        if rank.job.trigger:
            rank.refusal_checks.append(self._check_unharmed)

    @property
    def oracles(self) -> tuple[Oracle, Oracle]:
        """The one that computes as the implementation was asked to, and the one in float64."""
        return self.observer.oracles

    @property
    def origin(self) -> dict[str, Tensor]:
        """The state from which updates are measured."""
        return self.observer.origin

    def train(self, steps: int = 3, *, syncs: Sequence[bool] = (True,), **forward: Any) -> None:
        """Reads gradients and weights in the first step, and weights after the last.

        The steps between go unread on purpose: a read can make an engine refresh a stale copy.

        Args:
            steps: The number of optimizer steps.
            syncs: One entry for each microbatch of a step, which says whether it syncs gradients.
            forward: Keywords for `forward`.
        """
        reads_early = not self.rank.job.reads_last
        for index in range(steps):
            self.accumulate_all(syncs, **forward)
            if reads_early and index == 0 and self._can_read_gradients_in_passing():
                with during(Phase.READING):
                    self.check_gradients()
            self.step()
            # A later exception counts as a refusal only if no step before it went wrong.
            if index == steps - 1 or (reads_early and (index == 0 or self.rank.job.trigger)):
                with during(Phase.READING):
                    self.check_weights()

    def step_on_tokens(self, microbatches: int, kept: Callable[[int, int], int]) -> None:
        """One step on so many microbatches of a language model. The oracle takes all as one large batch.

        `kept` gives the number of tokens with a label, for a rank and a microbatch.
        """
        self.rank.require(Feature.TOKEN_LOSS)
        drawn = [self._batches(self.clock + each, 1.0, {}) for each in range(microbatches)]
        for position, batches in enumerate(drawn):
            for place, batch in enumerate(batches):
                batch.kwargs["labels"].view(-1)[kept(place, position) :] = -100
        self.clock += microbatches
        own = [self._on_device(batches[self.layout.place]).kwargs for batches in drawn]
        with self.observer.changing_weights():
            norm = self.sharded.step_on_tokens(own, self.loss_divisor)
        everything = [batch.kwargs for batches in drawn for batch in batches]
        large = Batch((), {key: torch.cat([each[key] for each in everything]) for key in own[0]}, 0)
        for oracle in self.oracles:
            oracle.accumulate_by(lambda model, **batch: model(**batch)["loss"].backward(), [large])
        self.observer.follow_step(norm)
        self.compare.step += 1
        self.zero_grad()

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Load this full state into the implementation and the oracle."""
        self.rank.require(Feature.LOAD_STATE)
        with self.loading(state):
            self.sharded.load_full_state({name: tensor.clone() for name, tensor in state.items()})

    def loading(self, state: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """In here the implementation is given `state`. If it refuses, it must hold all of that or none."""
        return self.observer.loading(state)

    def restart_from(self, state: Mapping[str, Tensor]) -> None:
        """Tell the oracles that the implementation now holds `state`."""
        self.observer.restart_from(state)

    def rebase(self) -> None:
        """Check the weights, then measure from here: what does not train from now on must keep its bits."""
        with during(Phase.READING):
            state = self.state()
        self.check_weights(state)
        self.restart_from({name: state[name] for name in self.observer.exact.masters})

    def check_gradients(self, gradients: Mapping[str, Tensor] | None = None) -> None:
        """Compare these gradients, or else the adapter's, which needs `FULL_GRADS`."""
        if gradients is not None:
            self.observer.check_gradients(gradients)
            return
        self.rank.require(Feature.FULL_GRADS)
        if Feature.FULL_GRADS not in self.adapter.features:
            raise NotRun("this trial bypasses the adapter, so it cannot read gradients. Pass them in")
        self.observer.look_at_gradients()

    def check_input_gradients(self, forward: Forward) -> None:
        """Compare the gradients of the inputs of a `forward(input_grad=True)`, after its backward."""
        self.observer.look_at_input_gradients(forward)

    def check_weights(self, state: Mapping[str, Tensor] | None = None) -> None:
        """Compare the change of every parameter since the start, and the buffers."""
        self.observer.check_weights(self.state() if state is None else state)

    def _can_read_gradients_in_passing(self) -> bool:
        """Elsewhere reading is a job of its own with its own cases, and a fault in it would hide every other.

        The update, which `train` always compares, shows a wrong gradient too.
        """
        setup = self.setup
        elsewhere = setup.offload or setup.replicas or setup.tensor_parallel or setup.expert_parallel
        return Feature.FULL_GRADS in self.adapter.features and not (elsewhere or setup.loss_scale)

    def _check_unharmed(self) -> None:
        """A method of the trial, so that the rank keeps the trial alive for it."""
        self.observer.check_unharmed()
