"""The observer that takes the oracle through every move of the implementation, and compares the two."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.adapters.plan import Placement
from fsdp_conformance.oracle.batch import Batch
from fsdp_conformance.oracle.comparison import widen
from fsdp_conformance.oracle.plain import Arithmetic, Oracle
from fsdp_conformance.oracle.tolerance import rms
from fsdp_conformance.oracle.workload import Loss, Workload, named_tensors
from fsdp_conformance.spec.errors import HarnessError, Mismatch
from fsdp_conformance.trial.drive import Drive
from fsdp_conformance.trial.job import Mode
from fsdp_conformance.trial.observer import Batches, Forward, Observer, total
from fsdp_conformance.trial.phases import Phase, during
from fsdp_conformance.trial.randomness import HostRandomness, SharedRandomness
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.shard_watch import ShardWatch
from fsdp_conformance.trial.shared_oracle import can_share, of_all_places
from fsdp_conformance.trial.suspects import stale_outputs, wrong_gradients


class Lockstep(Observer):
    """`exact` computes in float64 on the CPU. `plain` computes as the implementation was asked to, on the
    same device, and so shows how much rounding to allow.
    """

    def __init__(self, drive: Drive, rank: Rank) -> None:
        self._drive: Drive = weakref.proxy(drive)  # A cycle would keep the oracle's device memory.
        self._randomness = (HostRandomness if rank.config.mode is Mode.THREAD else SharedRandomness)(
            rank.device
        )
        #: The state that the implementation is being given.
        self._incoming: Mapping[str, Tensor] | None = None
        #: `None` while the weights are meant to change, and where nothing may be refused.
        self._watch: ShardWatch | None = None

    @property
    def oracles(self) -> tuple[Oracle, Oracle]:
        return self.plain, self.exact

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [oracle.optimizer for oracle in self.oracles]

    def before_sharding(self, workload: Workload) -> None:
        setup, ranks = self._drive.setup, len(self._drive.layout.feeds)
        like_implementation = Arithmetic(
            self._drive.rank.device, setup.cast, setup.precision, setup.unit_precision, setup.loss_scale
        )
        self.plain = Oracle(workload.model, ranks, like_implementation, setup.optimizer, setup.prepare)
        self.exact = Oracle(workload.model, ranks, Arithmetic(), setup.optimizer, setup.prepare)
        dtypes = (
            setup.low_dtypes
            | {m.dtype for m in self.plain.masters.values() if m.is_floating_point()}
            | {torch.float32}
        )
        self.coarsest_dtype = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        self._shares = can_share(self._drive.rank, self._drive.layout, workload.model)
        #: Where this rank's batch is among those that the oracles compute.
        self._own = 0 if self._shares else self._drive.layout.place
        #: The state from which updates are measured.
        self.origin = self.plain.state(self._drive.layout.place)
        self.exact.load(self.origin)

    def after_sharding(self) -> None:
        if self._drive.setup.placement is Placement.META and not self._drive.setup.broadcast:
            with during(Phase.READING):
                self._adopt_initial_state()
        self._watch_shards()

    def _adopt_initial_state(self) -> None:
        state = self._drive.state()
        self._drive.compare.same_shapes("full state", state, self.origin)
        for name, tensor in state.items():
            if not tensor.isfinite().all():
                raise Mismatch(f"{name} holds uninitialised memory after initialisation from the meta device")
        self.restart_from(state)

    def seeded_for(self, batch: Batch) -> AbstractContextManager[None]:
        return self._randomness.for_implementation(batch)

    def after_forward(
        self, result: Forward, batches: Batches, loss: Loss, method: str | None, input_grad: bool
    ) -> None:
        everyone = batches()
        drawn = [everyone[self._drive.layout.place]] if self._shares else everyone
        result.oracles = [
            self.plain.forward(drawn, loss, method, input_grad, self._randomness.for_plain),
            self.exact.forward(drawn, loss, method, input_grad, self._randomness.for_exact),
        ]
        everyone[-1].seed_host_generator()  # Replicas that initialise a later model must draw alike.
        plain, exact = (dict(named_tensors(passes.outputs[self._own])) for passes in result.oracles)

        def again(name: str) -> Tensor:
            return dict(named_tensors(self.exact.forward(drawn, loss, method, False).outputs[self._own]))[
                name
            ]

        with self._randomness.comparing_outputs(result.batch):
            self._drive.compare.close(
                "output",
                dict(named_tensors(result.output)),
                plain,
                exact,
                self.coarsest_dtype,
                suspects=lambda name: stale_outputs(self.exact, self._drive.unit_names, partial(again, name)),
            )

    def after_backward(self, forwards: Sequence[Forward], retain_graph: bool) -> None:
        found = []
        for index, oracle in enumerate(self.oracles):
            by_rank = zip(*(forward.oracles[index].losses for forward in forwards), strict=True)
            with self._randomness.replaying() if oracle is self.exact else nullcontext():
                found.append(oracle.backward([total(losses) for losses in by_rank], retain_graph))
        if self._shares:
            found = of_all_places(self._drive.rank, self._drive.layout, [own for (own,) in found])
        for oracle, gradients in zip(self.oracles, found, strict=True):
            oracle.add_mean(gradients)

    def after_passes(self, passes: Callable[..., object], batches: Batches) -> None:
        drawn = batches()
        for oracle in self.oracles:
            oracle.accumulate_by(passes, drawn)

    def step(self, update: Callable[[], Any]) -> Any:
        with self.changing_weights(), during(Phase.STEP):
            norm = update()
        return self.follow_step(norm)

    def follow_step(self, norm: Any) -> Any:
        if self._drive.setup.loss_scale is not None and self.plain.has_overflowed():
            self.plain.loss_scale /= 2
            return norm
        plain, exact = (oracle.step(self._drive.setup.clip) for oracle in self.oracles)
        if plain is not None and exact is not None:
            if norm is None:
                raise HarnessError(
                    "`step` returned None although the plan clips. Return the norm before clipping."
                )
            actual = torch.tensor(float(norm), dtype=torch.float64)
            self._drive.compare.close(
                "gradient norm", {"": actual}, {"": plain}, {"": exact}, self.coarsest_dtype
            )
        return norm

    def after_zero_grad(self, set_to_none: bool) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none=set_to_none)

    def after_set_training(self, mode: bool) -> None:
        for oracle in self.oracles:
            oracle.model.train(mode)

    def after_set_requires_grad(self, name: str, requires_grad: bool) -> None:
        for oracle in self.oracles:
            oracle.set_requires_grad(name, requires_grad)

    @contextmanager
    def loading(self, state: Mapping[str, Tensor]) -> Iterator[None]:
        self._incoming = state
        with self.changing_weights():
            yield
        self._incoming = None
        self.restart_from(state)

    def restart_from(self, state: Mapping[str, Tensor]) -> None:
        for oracle in self.oracles:
            oracle.load(state)
        self.origin = self.plain.state(self._drive.layout.place)

    def look_at_weights(self) -> Mapping[str, Tensor]:
        self.check_weights(state := self._drive.state())
        return state

    def look_at_gradients(self) -> None:
        gradients = self._drive.gradients()
        if self._drive.setup.loss_scale is not None:
            gradients = {name: each / self._drive.sharded.loss_scale() for name, each in gradients.items()}
        self.check_gradients(gradients)

    def check_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        found = {self.exact.aliases.get(name, name): gradient for name, gradient in gradients.items()}

        def filled(gradients: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
            zeros = {name: torch.zeros(master.shape) for name, master in self.exact.masters.items()}
            return zeros | {name: gradient for name, gradient in gradients.items() if gradient is not None}

        plain, exact = (filled(oracle.gradients()) for oracle in self.oracles)
        suspects = partial(wrong_gradients, self.exact)
        self._drive.compare.close(
            "gradient", filled(found), plain, exact, self.coarsest_dtype, None, suspects
        )

    def look_at_input_gradients(self, forward: Forward) -> None:
        def gradients(batch: Batch, factor: float) -> dict[str, Tensor]:
            return {name: t.grad * factor for name, t in batch.tensors().items() if t.grad is not None}

        plain, exact = (
            [gradients(batch, 1 / oracle.loss_scale) for batch in passes.batches]
            for oracle, passes in zip(self.oracles, forward.oracles, strict=True)
        )
        actual = gradients(forward.batch, self._drive.loss_divisor / self.plain.loss_scale)
        # No sum over rows goes into these, so one sensitive row decides a rank's error, and that is luck.
        peers = [(low[name], high[name]) for low, high in zip(plain, exact, strict=True) for name in high]
        own = plain[self._own], exact[self._own]
        self._drive.compare.close("input gradient", actual, *own, self.coarsest_dtype, peers=peers)

    def check_weights(self, state: Mapping[str, Tensor]) -> None:
        self._check_parameters(state)
        self._check_buffers(state, [name for name in self.origin if name not in self.exact.aliases])

    def _check_parameters(self, state: Mapping[str, Tensor]) -> None:
        plain, exact = (oracle.state(self._drive.layout.place) for oracle in self.oracles)
        self._drive.compare.same_shapes("full state", state, exact)
        names = [name for name in exact if name in self.exact.aliases]
        # A gradient that cancels, like that of a bias before a batch norm, is zero only up to rounding.
        idle = [name for name in names if self.exact.aliases[name] not in self.plain.learned]
        untouched = [
            name for name in idle if torch.equal(exact[name], self.origin[name].to(exact[name].dtype))
        ]
        self._drive.compare.identical(
            "untrained parameter", _only(untouched, state), _only(untouched, self.origin)
        )
        tied = {name: state[first] for name, first in self.exact.aliases.items() if name != first}
        self._drive.compare.identical("tied parameter", _only(list(tied), state), tied)
        trained = [name for name in names if name not in untouched]
        origin = widen(_only(trained, self.origin))
        updates = [
            {n: t - origin[n] for n, t in widen(_only(trained, s)).items()} for s in (state, plain, exact)
        ]
        # Each step rounds the stored weight once, however small its update.
        stored = {
            n: torch.finfo(plain[n].dtype).eps * rms(origin[n]) * self._drive.compare.step**0.5
            for n in trained
        }
        self._drive.compare.close(
            "update of", updates[0], updates[1], updates[2], self.coarsest_dtype, stored
        )

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        self._watch = None
        yield
        self._watch_shards()

    def _watch_shards(self) -> None:
        self._watch = ShardWatch(self._drive.sharded) if self._drive.rank.job.trigger else None

    def check_unharmed(self) -> None:
        """Whatever call raised, it is a refusal only if the weights are still right."""
        # In the middle of a pass, an engine's full state can be wrong while its shards are whole.
        if not any(self._drive.rank.exchange(self._watch is None or self._watch.saw_a_write())):
            return
        try:
            state = self._drive.state()
        except (Mismatch, HarnessError):
            raise
        except Exception:  # an engine need not be usable after it has refused
            return
        if self._incoming is None:
            self._check_parameters(state)  # a forward that was cut short has changed some buffers
            return
        with suppress(Mismatch):
            self._drive.compare.identical("loaded", state, self._incoming)
            return
        self.check_weights(state)

    def _check_buffers(self, state: Mapping[str, Tensor], names: list[str]) -> None:
        """Each rank has buffers of its own, and a full state may hold those or the first rank's."""

        def compare_with(place: int) -> None:
            plain, exact = (oracle.state(place) for oracle in self.oracles)
            for name in names:
                actual = {name: state[name]}
                if exact[name].is_floating_point() or exact[name].is_complex():
                    self._drive.compare.close(
                        "buffer", actual, {name: plain[name]}, {name: exact[name]}, self.coarsest_dtype
                    )
                else:
                    self._drive.compare.identical("buffer", actual, {name: exact[name]})

        if not names:
            return
        margin = self._drive.rank.notes.margin
        try:
            compare_with(self._drive.layout.place)
        except Mismatch:
            self._drive.rank.notes.margin = margin
            compare_with(0)


def _only(names: Sequence[str], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensors[name] for name in names}
