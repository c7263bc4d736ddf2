"""Trains a model under the implementation. With no observer, it is for cases that measure."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.adapters.plan import Placement
from fsdp_conformance.observe.memory import local_piece
from fsdp_conformance.oracle.batch import Batch, PerRank, cast_floats
from fsdp_conformance.oracle.comparison import Comparison, raw_bytes
from fsdp_conformance.oracle.workload import Loss, ModelFactory, Workload, build
from fsdp_conformance.spec.errors import HarnessError, LoudMismatch, Mismatch, Unsupported
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.trial.layout import layout_for
from fsdp_conformance.trial.limits import model_within_limits, within_limits
from fsdp_conformance.trial.observer import Forward, Observer, total
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.setup import Setup, names_under
from fsdp_conformance.trial.sharding import shard

#: What torch's checkpoint wrapper puts into names. A case adds that wrapper, so the harness takes it out.
_WRAPPER_PREFIX = "_checkpoint_wrapped_module."


class Drive:
    """Shards a model and trains it. A case gets one from `FSDPTest.drive`.

    Args:
        rank: The rank that the case runs on, `FSDPTest.context`.
        factory: Builds the model, which gets the same initial weights on every rank.
        setup: The units, mesh, precision, optimizer and other settings.
        adapter: Shards the model in place of the adapter under test.
        observer: Is told of every forward, backward and step.
    """

    def __init__(
        self,
        rank: Rank,
        factory: ModelFactory,
        setup: Setup,
        adapter: Adapter | None = None,
        observer: Observer | None = None,
    ) -> None:
        setup = setup if adapter else within_limits(rank, setup)
        rank.require(*setup.features())
        self.rank, self.setup, self.observer = rank, setup, observer or Observer()
        self.adapter = adapter or rank.ready_adapter()
        if setup.through is not None:
            self.adapter = setup.through.adapter(self.adapter)
        if lacking := sorted(
            str(d).removeprefix("torch.") for d in setup.low_dtypes - set(self.adapter.dtypes)
        ):
            rank.notes.features.update(lacking)
            raise Unsupported(f"the adapter does not claim {', '.join(lacking)}", lacking)
        self.layout = layout_for(rank, setup)
        self.compare = Comparison(rank.index, rank.notes)
        #: How many batches have been drawn. Set it back to draw the same ones again.
        self.clock = 0
        self._in_microbatch = False
        self._preloaded: dict[int, Batch] = {}
        workload = self._build(factory, meta=False)
        self.setup = setup = setup if adapter else model_within_limits(rank, setup, workload)
        self._inputs, self._loss = workload.inputs, workload.loss
        self.parameter_bytes = {n: p.numel() * p.element_size() for n, p in workload.model.named_parameters()}
        self.parameter_names = {name for name, _ in workload.model.named_parameters(remove_duplicate=False)}
        self.parameter_shapes = [p.shape or (1,) for p in workload.model.parameters()]
        self.unit_names = setup.unit_names(workload)
        self.observer.before_sharding(workload)
        if setup.placement is Placement.META and not (setup.broadcast and self.layout.place == 0):
            workload = self._build(factory, meta=True)
        #: The module that the adapter was given.
        self.model: Any = workload.model
        self.sharded = shard(self.adapter, workload, setup, self.layout, rank.device)

    def forward(
        self,
        *,
        method: str | None = None,
        loss: Loss | None = None,
        weight: float | PerRank = 1.0,
        input_grad: bool = False,
        **kwargs: Any,
    ) -> Forward:
        """Run the next batch. The result has its output and loss.

        Args:
            method: Call this one of the setup's `forward_methods` in place of `forward`.
            loss: Replaces the workload's loss.
            weight: A factor for the loss.
            input_grad: Make the floating-point inputs require gradients.
            kwargs: More keywords for the model. Any of them may be `PerRank`.
        """
        batch = _with_arguments(self._next_batch(), self.layout.place, weight, kwargs)
        batch = batch.requiring_grad() if input_grad else batch
        with self.observer.seeded_for(batch):
            if method is None:
                output = self.sharded(*batch.args, **batch.kwargs)
            else:
                output = self.sharded.call(method, *batch.args, **batch.kwargs)
        result = Forward(output, None, batch)
        batches = partial(self._batches, self.clock - 1, weight, kwargs)
        self.observer.after_forward(result, batches, loss or self._loss, method, input_grad)
        if torch.is_grad_enabled():
            result.loss = (loss or self._loss)(output, batch.phase) * batch.weight
        return result

    def backward(self, *forwards: Forward, retain_graph: bool = False, last: bool = True) -> None:
        """One backward through the sum of these forwards' losses. `last`: the optimizer steps next."""
        loss = total([forward.loss for forward in forwards])
        if not loss.requires_grad:
            raise Mismatch("the loss does not require a gradient, so nothing would train")
        options = {"retain_graph": True} if retain_graph else {}
        with nullcontext() if self._in_microbatch else self.microbatch(last=last):
            self.sharded.backward(loss / self.loss_divisor if self.loss_divisor > 1 else loss, **options)
        self.observer.after_backward(forwards, retain_graph)

    @contextmanager
    def microbatch(self, *, last: bool = True, sync: bool = True) -> Iterator[None]:
        if not sync:
            self.rank.require(Feature.NO_SYNC)
        self._in_microbatch = True
        try:
            with self.sharded.microbatch(last=last, sync=sync):
                yield
        finally:
            self._in_microbatch = False

    def accumulate(self, *, last: bool = True, sync: bool = True, **forward: Any) -> None:
        """Forward and backward for one microbatch."""
        with self.microbatch(last=last, sync=sync):
            self.backward(self.forward(**forward))

    def accumulate_by(self, passes: Callable[..., object], *, last: bool = True, sync: bool = True) -> None:
        """One microbatch, for which `passes(module, *inputs)` runs the forwards and backwards itself."""
        batch = self._next_batch()
        with self.microbatch(last=last, sync=sync):
            passes(self.sharded.module, *batch.args, **batch.kwargs)
        self.observer.after_passes(passes, partial(self._batches, self.clock - 1, 1.0, {}))

    def step(self, *, zero: bool = True) -> Any:
        """Clip, update and clear the gradients. Returns the norm before clipping, if any."""
        norm = self.observer.step(self.sharded.step)
        self.compare.step += 1
        if zero:
            self.zero_grad()
        return norm

    def zero_grad(self, *, set_to_none: bool = True) -> None:
        self.sharded.zero_grad(set_to_none=set_to_none)
        self.observer.after_zero_grad(set_to_none)

    def train(self, steps: int = 3, *, syncs: Sequence[bool] = (True,), **forward: Any) -> None:
        """`steps` times: a microbatch for each of `syncs`, then a step."""
        for _ in range(steps):
            self.accumulate_all(syncs, **forward)
            self.step()

    def accumulate_all(self, syncs: Sequence[bool], **forward: Any) -> None:
        for index, sync in enumerate(syncs):
            self.accumulate(last=index == len(syncs) - 1, sync=sync, **forward)

    def evaluate(self, *, grad: bool = False, **forward: Any) -> Forward:
        """A forward in evaluation mode that no backward follows."""
        self.set_training(False)
        with torch.set_grad_enabled(grad):
            result = self.forward(**forward)
        self.set_training(True)
        return result

    def set_training(self, mode: bool) -> None:
        self.sharded.train(mode)
        self.observer.after_set_training(mode)

    def set_requires_grad(self, prefix: str, requires_grad: bool) -> None:
        """Freeze or unfreeze a parameter, or all those of a module."""
        self.rank.require(Feature.REFREEZE)
        for name in names_under([prefix], list(self.parameter_bytes)):
            try:
                self.sharded.set_requires_grad(name, requires_grad)
            except RuntimeError as error:
                if "leaf variables" not in str(error):
                    raise
                # It is raised in the adapter, about what the engine has left in the module.
                raise LoudMismatch(f"{name} cannot be frozen: the module holds a view in its place") from None
            self.observer.after_set_requires_grad(name, requires_grad)

    def preload(self, batches: int) -> list[Batch]:
        """Put the next batches on the device now: a blocking copy between steps would hide races."""
        for clock in range(self.clock, self.clock + batches):
            self._preloaded[clock] = self._on_device(self._draw(self.layout.place, clock))
        return list(self._preloaded.values())

    def state(self) -> dict[str, Tensor]:
        """The full state on the CPU, on every rank. The ranks' parameters must agree bit for bit."""
        return self._agreed("full_state", self.sharded.full_state())

    def gradients(self) -> dict[str, Tensor]:
        """The full gradients on the CPU, without the parameters that have none."""
        self.rank.require(Feature.FULL_GRADS)
        found = self.sharded.full_grads()
        if isinstance(found, Mapping):
            found = {name: gradient for name, gradient in found.items() if gradient is not None}
        return self._agreed("full_grads", found)

    def check_all_weights_equal(self, value: float) -> None:
        """Bit for bit, in float32: for `models.Summed`."""
        state = self.state()
        expected = {name: torch.full(state[name].shape, float(value)) for name in self.parameter_bytes}
        self.compare.identical("weight", state, expected)

    def optimizer_tensors(self) -> dict[str, list[Tensor]]:
        """This rank's pieces of what the optimizer holds, by kind, without counters and empty pieces."""
        optimizer = self.sharded.optimizer
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        kinds = {
            "parameters": parameters,
            "gradients": [p.grad for p in parameters],
            "optimizer state": [value for state in optimizer.state.values() for value in state.values()],
        }
        return {
            kind: [
                local_piece(t) for t in found if isinstance(t, Tensor) and t.dim() and local_piece(t).numel()
            ]
            for kind, found in kinds.items()
        }

    def close(self) -> None:
        """Drop the model and its optimizer."""
        if hasattr(self, "sharded"):
            self.sharded.close()
            del self.sharded, self.model

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """The implementation's, and the observer's."""
        return [self.sharded.optimizer, *self.observer.optimizers]

    @property
    def model_bytes(self) -> int:
        return sum(self.parameter_bytes.values())

    @property
    def loss_divisor(self) -> int:
        return self.layout.mesh.size() if self.adapter.reduction == "sum" else 1

    def _build(self, factory: ModelFactory, *, meta: bool) -> Workload:
        workload = build(factory, self.rank.job.seed + self.setup.variant, meta=meta)
        parameters = dict(workload.model.named_parameters())
        for name in names_under(self.setup.frozen, list(parameters)):
            parameters[name].requires_grad_(False)
        return workload

    def _representable(self, value: Any) -> Any:
        for dtype in sorted(self.setup.low_dtypes, key=str):
            value = cast_floats(cast_floats(value, dtype), torch.float32)
        return value

    def _next_batch(self) -> Batch:
        clock, self.clock = self.clock, self.clock + 1
        return self._preloaded.pop(clock, None) or self._on_device(self._draw(self.layout.place, clock))

    def _draw(self, place: int, clock: int) -> Batch:
        seed = zlib.crc32(f"{self.rank.job.seed} {self.layout.feeds[place]} {clock}".encode())
        return Batch.draw(self._inputs, seed).map(self._representable)

    def _batches(self, clock: int, weight: float | PerRank, kwargs: dict[str, Any]) -> list[Batch]:
        places = range(len(self.layout.feeds))
        return [_with_arguments(self._draw(place, clock), place, weight, kwargs) for place in places]

    def _on_device(self, batch: Batch) -> Batch:
        dtype = None if self.setup.raw_inputs else self.setup.precision.param or self.setup.cast
        return batch.to(self.rank.device, dtype)

    def _agreed(self, method: str, found: Any) -> dict[str, Tensor]:
        own = _on_host(method, found)
        digests = {
            name: hashlib.blake2b(raw_bytes(tensor).numpy().data).digest()
            for name, tensor in own.items()
            if name in self.parameter_names
        }
        everyone = self.rank.exchange(digests if own else None)
        members = self.layout.members if self.rank.store is not None else (0,)
        first = everyone[members[0]] or {}
        for member in members:
            theirs = everyone[member]
            if theirs is not None and theirs != first:
                name = next(n for n in (*first, *theirs) if first.get(n) != theirs.get(n))
                raise Mismatch(f"ranks {members[0]} and {member} disagree about {name!r} in {method}")
        if any(entry is None for entry in everyone):
            from_first = self.rank.exchange(own if self.rank.index == members[0] else {})[members[0]]
            return own or from_first
        return own


def _with_arguments(batch: Batch, place: int, weight: float | PerRank, kwargs: dict[str, Any]) -> Batch:
    def own(value: Any) -> Any:
        return value.value(place) if isinstance(value, PerRank) else value

    return replace(batch, weight=own(weight), kwargs=batch.kwargs | {k: own(v) for k, v in kwargs.items()})


def _on_host(method: str, found: Any) -> dict[str, Tensor]:
    if not isinstance(found, Mapping):
        raise HarnessError(f"{method} returned {type(found).__name__}. Return a dict from names to tensors.")
    for name, tensor in found.items():
        if isinstance(tensor, DTensor):
            raise HarnessError(
                f"{method} gave a DTensor for {name!r}. Return full tensors: call full_tensor()."
            )
        if isinstance(tensor, Tensor) and tensor.is_meta:
            raise Mismatch(f"{name} was never materialised: in {method} it is still on the meta device")
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if is_plain and tensor.numel() and not tensor.untyped_storage().size():
            raise Mismatch(f"in {method}, {name} points to storage that has been freed")
    return {
        name.replace(_WRAPPER_PREFIX, ""): _plain_copy(tensor.detach())
        for name, tensor in found.items()
        if isinstance(tensor, Tensor)
    }


def _plain_copy(tensor: Tensor) -> Tensor:
    """On one rank no gather unwraps an extension's subclass."""
    if type(tensor) is Tensor:
        return tensor.to("cpu", copy=True)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
