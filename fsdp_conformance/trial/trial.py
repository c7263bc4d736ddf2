"""Trains the implementation and the oracle in lockstep, and compares them as it goes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.adapters.plan import Placement
from fsdp_conformance.errors import HarnessError, Mismatch
from fsdp_conformance.oracle.batch import Batch
from fsdp_conformance.oracle.comparison import widen
from fsdp_conformance.oracle.plain import Arithmetic, Oracle
from fsdp_conformance.oracle.tolerance import rms
from fsdp_conformance.oracle.workload import Loss, ModelFactory, Workload, named_tensors
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.trial.drive import Drive, Forward, total
from fsdp_conformance.trial.job import Mode
from fsdp_conformance.trial.phases import Phase, during
from fsdp_conformance.trial.randomness import HostRandomness, SharedRandomness
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.setup import Setup, names_under
from fsdp_conformance.trial.shard_watch import ShardWatch


class Trial(Drive):
    """Every forward's output is compared at once; gradients and weights when the case asks.

    `exact` computes in float64 on the CPU. `plain` computes as the implementation was asked to, on the
    same device, and so shows how much rounding to allow.
    """

    def __init__(
        self, rank: Rank, factory: ModelFactory, setup: Setup, adapter: Adapter | None = None
    ) -> None:
        self._randomness = (HostRandomness if rank.config.mode is Mode.THREAD else SharedRandomness)(
            rank.device
        )
        super().__init__(rank, factory, setup, adapter)
        if setup.placement is Placement.META and not setup.broadcast:
            with during(Phase.READING):
                self._adopt_initial_state()
        #: The state that the implementation is being given.
        self._incoming: Mapping[str, Tensor] | None = None
        #: `None` while the weights are meant to change, and where nothing may be refused.
        self._watch: ShardWatch | None = None
        if rank.job.trigger:
            self._watch = ShardWatch(self.sharded)
            rank.refusal_checks.append(self._check_unharmed)

    @property
    def oracles(self) -> tuple[Oracle, Oracle]:
        return self.plain, self.exact

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.sharded.optimizer, *(oracle.optimizer for oracle in self.oracles)]

    def train(self, steps: int = 3, *, syncs: Sequence[bool] = (True,), **forward: Any) -> None:
        """Reads gradients and weights in the first step, and weights after the last.

        The steps between go unread on purpose: a read can make an engine refresh a stale copy.
        """
        reads_early = not self.rank.job.reads_last
        for index in range(steps):
            self.accumulate_all(syncs, **forward)
            if reads_early and index == 0:
                with during(Phase.READING):
                    self.check_gradients()
            self.step()
            # A later exception counts as a refusal only if no step before it went wrong.
            if index == steps - 1 or (reads_early and (index == 0 or self.rank.job.trigger)):
                with during(Phase.READING):
                    self.check_weights()

    def backward(self, *forwards: Forward, retain_graph: bool = False, last: bool = True) -> None:
        super().backward(*forwards, retain_graph=retain_graph, last=last)
        for index, oracle in enumerate(self.oracles):
            by_rank = zip(*(forward.oracles[index].losses for forward in forwards), strict=True)
            with self._randomness.replaying() if oracle is self.exact else nullcontext():
                oracle.backward([total(losses) for losses in by_rank], retain_graph)

    def accumulate_by(self, passes: Callable[..., object], *, last: bool = True, sync: bool = True) -> None:
        batches = self._batches(self.clock, 1.0, {})
        super().accumulate_by(passes, last=last, sync=sync)
        for oracle in self.oracles:
            oracle.accumulate_by(passes, batches)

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
        with self._changing_weights():
            norm = self.sharded.step_on_tokens(own, self.loss_divisor)
        everything = [batch.kwargs for batches in drawn for batch in batches]
        large = Batch((), {key: torch.cat([each[key] for each in everything]) for key in own[0]}, 0)
        for oracle in self.oracles:
            oracle.accumulate_by(lambda model, **batch: model(**batch)["loss"].backward(), [large])
        self._follow_step(norm)
        self.compare.step += 1
        self.zero_grad()

    def zero_grad(self, *, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none=set_to_none)
        for oracle in self.oracles:
            oracle.optimizer.zero_grad(set_to_none=set_to_none)

    def set_training(self, mode: bool) -> None:
        super().set_training(mode)
        for oracle in self.oracles:
            oracle.model.train(mode)

    def set_requires_grad(self, prefix: str, requires_grad: bool) -> None:
        super().set_requires_grad(prefix, requires_grad)
        for name in names_under([prefix], list(self.exact.masters)):
            for oracle in self.oracles:
                oracle.set_requires_grad(name, requires_grad)

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.rank.require(Feature.LOAD_STATE)
        with self.loading(state):
            self.sharded.load_full_state({name: tensor.clone() for name, tensor in state.items()})

    @contextmanager
    def loading(self, state: Mapping[str, Tensor]) -> Iterator[None]:
        """In here the implementation is given `state`. If it refuses, it must hold all of that or none."""
        self._incoming = state
        with self._changing_weights():
            yield
        self._incoming = None
        self.restart_from(state)

    def restart_from(self, state: Mapping[str, Tensor]) -> None:
        """Tell the oracles that the implementation now holds `state`."""
        for oracle in self.oracles:
            oracle.load(state)
        self.origin = self.plain.state(self.layout.place)

    def rebase(self) -> None:
        """Check the weights, then measure from here: what does not train from now on must keep its bits."""
        with during(Phase.READING):
            state = self.state()
        self.check_weights(state)
        for oracle in self.oracles:
            oracle.load({name: state[name] for name in oracle.masters})
        self.origin = self.plain.state(self.layout.place)

    def check_gradients(self, gradients: Mapping[str, Tensor] | None = None) -> None:
        """Compare these gradients, or else the adapter's if it can read them. The update shows them too.

        Under offload or on a mesh, reading is a job of its own with its own cases, and is left out here
        so that a fault in it does not hide every other.
        """
        if gradients is None:
            setup = self.setup
            elsewhere = setup.offload or setup.replicas or setup.tensor_parallel or setup.expert_parallel
            if Feature.FULL_GRADS not in self.adapter.features or setup.loss_scale or elsewhere:
                return
            gradients = self.gradients()
        found = {self.exact.aliases.get(name, name): gradient for name, gradient in gradients.items()}

        def filled(gradients: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
            zeros = {name: torch.zeros(master.shape) for name, master in self.exact.masters.items()}
            return zeros | {name: gradient for name, gradient in gradients.items() if gradient is not None}

        plain, exact = (filled(oracle.gradients()) for oracle in self.oracles)
        self.compare.close("gradient", filled(found), plain, exact, self.coarsest_dtype)

    def check_input_gradients(self, forward: Forward) -> None:
        def gradients(tensors: Mapping[str, Tensor], factor: int = 1) -> dict[str, Tensor]:
            return {name: t.grad * factor for name, t in tensors.items() if t.grad is not None}

        plain, exact = (gradients(p.batches[self.layout.place].tensors()) for p in forward.oracles)
        actual = gradients(forward.batch.tensors(), self.loss_divisor)
        self.compare.close("input gradient", actual, plain, exact, self.coarsest_dtype)

    def check_weights(self, state: Mapping[str, Tensor] | None = None) -> None:
        """Compare the change of every parameter since the start, and the buffers."""
        state = self.state() if state is None else state
        self._check_parameters(state)
        self._check_buffers(state, [name for name in self.origin if name not in self.exact.aliases])

    def _check_parameters(self, state: Mapping[str, Tensor]) -> None:
        plain, exact = (oracle.state(self.layout.place) for oracle in self.oracles)
        self.compare.same_shapes("full state", state, exact)
        names = [name for name in exact if name in self.exact.aliases]
        # A gradient that cancels, like that of a bias before a batch norm, is zero only up to rounding.
        idle = [name for name in names if self.exact.aliases[name] not in self.plain.learned]
        untouched = [name for name in idle if torch.equal(exact[name], self.origin[name].double())]
        self.compare.identical("untrained parameter", _only(untouched, state), _only(untouched, self.origin))
        tied = {name: state[first] for name, first in self.exact.aliases.items() if name != first}
        self.compare.identical("tied parameter", _only(list(tied), state), tied)
        trained = [name for name in names if name not in untouched]
        origin = widen(_only(trained, self.origin))
        updates = [
            {n: t - origin[n] for n, t in widen(_only(trained, s)).items()} for s in (state, plain, exact)
        ]
        # Each step rounds the stored weight once, however small its update.
        stored = {
            n: torch.finfo(plain[n].dtype).eps * rms(origin[n]) * self.compare.step**0.5 for n in trained
        }
        self.compare.close("update of", updates[0], updates[1], updates[2], self.coarsest_dtype, stored)

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        self._watch = None
        yield
        self._watch = ShardWatch(self.sharded) if self.rank.job.trigger else None

    def _check_unharmed(self) -> None:
        """Whatever call raised, it is a refusal only if the weights are still right."""
        # In the middle of a pass, an engine's full state can be wrong while its shards are whole.
        if not any(self.rank.exchange(self._watch is None or self._watch.saw_a_write())):
            return
        try:
            state = self.state()
        except (Mismatch, HarnessError):
            raise
        except Exception:  # an engine need not be usable after it has refused
            return
        if self._incoming is None:
            self._check_parameters(state)  # a forward that was cut short has changed some buffers
            return
        with suppress(Mismatch):
            self.compare.identical("loaded", state, self._incoming)
            return
        self.check_weights(state)

    def _seeded_for(self, batch: Batch) -> AbstractContextManager[None]:
        return self._randomness.for_implementation(batch)

    def _before_sharding(self, workload: Workload) -> None:
        setup, ranks = self.setup, len(self.layout.feeds)
        like_implementation = Arithmetic(
            self.rank.device, setup.cast, setup.precision, setup.unit_precision, setup.loss_scale
        )
        self.plain = Oracle(workload.model, ranks, like_implementation, setup.optimizer, setup.prepare)
        self.exact = Oracle(workload.model, ranks, Arithmetic(), setup.optimizer, setup.prepare)
        dtypes = (
            setup.low_dtypes
            | {m.dtype for m in self.plain.masters.values() if m.is_floating_point()}
            | {torch.float32}
        )
        self.coarsest_dtype = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        #: The state from which updates are measured.
        self.origin = self.plain.state(self.layout.place)
        self.exact.load(self.origin)

    def _adopt_initial_state(self) -> None:
        state = self.state()
        self.compare.same_shapes("full state", state, self.origin)
        for name, tensor in state.items():
            if not tensor.isfinite().all():
                raise Mismatch(f"{name} holds uninitialised memory after initialisation from the meta device")
        self.restart_from(state)

    def _after_forward(
        self,
        result: Forward,
        loss: Loss,
        method: str | None,
        weight: Any,
        input_grad: bool,
        kwargs: dict[str, Any],
    ) -> None:
        batches = self._batches(self.clock - 1, weight, kwargs)
        result.oracles = [
            self.plain.forward(batches, loss, method, input_grad, self._randomness.for_plain),
            self.exact.forward(batches, loss, method, input_grad, self._randomness.for_exact),
        ]
        plain, exact = (dict(named_tensors(passes.outputs[self.layout.place])) for passes in result.oracles)
        with self._randomness.comparing_outputs(result.batch):
            self.compare.close(
                "output", dict(named_tensors(result.output)), plain, exact, self.coarsest_dtype
            )

    def _update(self) -> Any:
        with self._changing_weights(), during(Phase.STEP):
            norm = self.sharded.step()
        return self._follow_step(norm)

    def _follow_step(self, norm: Any) -> Any:
        if self.setup.loss_scale is not None and self.plain.has_overflowed():
            self.plain.loss_scale /= 2
            return norm
        plain, exact = (oracle.step(self.setup.clip) for oracle in self.oracles)
        if plain is not None and exact is not None:
            if norm is None:
                raise HarnessError(
                    "`step` returned None although the plan clips. Return the norm before clipping."
                )
            actual = torch.tensor(float(norm), dtype=torch.float64)
            self.compare.close("gradient norm", {"": actual}, {"": plain}, {"": exact}, self.coarsest_dtype)
        return norm

    def _check_buffers(self, state: Mapping[str, Tensor], names: list[str]) -> None:
        """Each rank has buffers of its own, and a full state may hold those or the first rank's."""

        def compare_with(place: int) -> None:
            plain, exact = (oracle.state(place) for oracle in self.oracles)
            for name in names:
                actual = {name: state[name]}
                if exact[name].is_floating_point():
                    self.compare.close(
                        "buffer", actual, {name: plain[name]}, {name: exact[name]}, self.coarsest_dtype
                    )
                else:
                    self.compare.identical("buffer", actual, {name: exact[name]})

        if not names:
            return
        margin = self.rank.notes.margin
        try:
            compare_with(self.layout.place)
        except Mismatch:
            self.rank.notes.margin = margin
            compare_with(0)


def _only(names: Sequence[str], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensors[name] for name in names}
