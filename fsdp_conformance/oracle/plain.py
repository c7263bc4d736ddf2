"""The oracle: plain PyTorch in one process, averaging the gradients of every rank's batch."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.oracle.batch import Batch, cast_floats, dtype_for, map_tensors
from fsdp_conformance.oracle.optimizers import OptimizerRecipe
from fsdp_conformance.oracle.policies import Clip, Precision
from fsdp_conformance.oracle.workload import Loss

_HOST = torch.device("cpu")
Gradients = dict[str, Tensor]
Seeding = Callable[[Batch], AbstractContextManager[object]]


def _host_seeding(batch: Batch) -> AbstractContextManager[object]:
    batch.seed_host_generator()
    return nullcontext()


def _share(gradient: Tensor, ranks: int) -> Tensor:
    """NCCL's average multiplies by a factor of the gradient's dtype. In bfloat16 a third is 0.2% off."""
    if gradient.itemsize > 2:
        return gradient / ranks
    return gradient * torch.tensor(1 / ranks, dtype=gradient.dtype, device=_HOST).item()


@dataclass(frozen=True)
class Arithmetic:
    """Where and in which dtypes an oracle computes."""

    device: torch.device = _HOST
    #: `None` keeps the model's own dtypes.
    master: torch.dtype | None = torch.float64
    precision: Precision = Precision()
    unit_precision: Mapping[str, Precision] = field(default_factory=dict)
    loss_scale: float | None = None

    def precision_at(self, name: str) -> Precision:
        enclosing = [unit for unit in self.unit_precision if name.startswith(f"{unit}.")]
        return self.unit_precision[max(enclosing, key=len)] if enclosing else self.precision


@dataclass
class Passes:
    """One forward for each rank."""

    batches: list[Batch]
    outputs: list[Any]
    losses: list[Tensor]


class Oracle:
    """Master weights with their optimizer, a working copy that computes, and buffers for each rank."""

    def __init__(
        self,
        model: nn.Module,
        ranks: int,
        arithmetic: Arithmetic,
        recipe: OptimizerRecipe,
        prepare: Callable[[nn.Module], object],
    ) -> None:
        self.arithmetic = arithmetic
        self.loss_scale = arithmetic.loss_scale or 1.0
        # `Module.to` would cast complex tensors to a real dtype too.
        self.model = copy.deepcopy(model)._apply(
            lambda t: t.to(arithmetic.device, dtype_for(t, arithmetic.master))
        )
        #: The parameters that a step since the last load had a gradient for, however small.
        self.learned: set[str] = set()
        #: In float64, to explain a failure: each rank's gradients from each backward since the last step,
        #: and the gradients and weights that this step began with.
        self.shares: list[Sequence[Gradients]] = []
        self.last_gradients: Gradients = {}
        self.last_weights: dict[str, Tensor] = {}
        self.working = dict(self.model.named_parameters())
        self.masters = {
            name: nn.Parameter(p.detach().clone(), p.requires_grad) for name, p in self.working.items()
        }
        self.optimizer = recipe(list(self.masters.items()))
        first_name = {id(p): name for name, p in self.working.items()}
        #: Every name of a parameter -> its first name.
        self.aliases = {n: first_name[id(p)] for n, p in self.model.named_parameters(remove_duplicate=False)}
        self.state_keys = list(self.model.state_dict())
        self._buffer_owners = {
            name: (self.model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, _ in self.model.named_buffers(remove_duplicate=False)
        }
        self._lower_precision()
        self.buffers = [{name: b.clone() for name, b in self._mounted().items()} for _ in range(ranks)]
        prepare(self.model)

    def forward(
        self,
        batches: Sequence[Batch],
        loss: Loss,
        method: str | None,
        input_grad: bool,
        seeding: Seeding = _host_seeding,
    ) -> Passes:
        """`seeding` gives a batch's forward its random numbers."""
        passes = Passes([], [], [])
        arithmetic = self.arithmetic
        for rank, batch in enumerate(batches):
            batch = batch.to(arithmetic.device, arithmetic.precision.param or arithmetic.master)
            batch = batch.requiring_grad() if input_grad else batch
            self._mount(rank)
            with seeding(batch):
                output = (getattr(self.model, method) if method else self.model)(*batch.args, **batch.kwargs)
            output = (
                cast_floats(output, arithmetic.precision.output) if arithmetic.precision.output else output
            )
            self.buffers[rank] = self._mounted()
            passes.batches.append(batch)
            passes.outputs.append(map_tensors(lambda t: t.detach().clone(), output))
            if torch.is_grad_enabled():
                passes.losses.append(loss(output, batch.phase) * batch.weight)
        return passes

    def backward(self, losses: Sequence[Tensor], retain_graph: bool) -> list[Gradients]:
        """The gradients of each rank's loss, for `add_mean`."""
        return [
            self._gradients_of(rank, partial((loss * self.loss_scale).backward, retain_graph=retain_graph))
            for rank, loss in enumerate(losses)
        ]

    def accumulate_by(self, passes: Callable[..., object], batches: Sequence[Batch]) -> None:
        dtype = self.arithmetic.precision.param or self.arithmetic.master
        placed = [batch.to(self.arithmetic.device, dtype) for batch in batches]
        runs = [partial(passes, self.model, *batch.args, **batch.kwargs) for batch in placed]
        self.add_mean([self._gradients_of(rank, run) for rank, run in enumerate(runs)])

    def _gradients_of(self, rank: int, backward: Callable[[], object]) -> Gradients:
        self._mount(rank)
        with torch.autograd.set_multithreading_enabled(False):  # the device's thread only costs time
            backward()
        found = {name: p.grad for name, p in self.working.items() if p.grad is not None}
        for name in found:
            self.working[name].grad = None
        return found

    def add_mean(self, by_rank: Sequence[Gradients]) -> None:
        """Add the mean of the ranks' gradients to the masters'."""
        if self.arithmetic == Arithmetic():
            self.shares.append(by_rank)
        for name, master in self.masters.items():
            dtype = self.arithmetic.precision_at(name).reduce
            shares = [
                _share(own[name].to(master.device, dtype), len(by_rank)) for own in by_rank if name in own
            ]
            if shares:
                gradient = sum(shares[1:], shares[0]).to(master.dtype) / self.loss_scale
                master.grad = gradient if master.grad is None else master.grad + gradient

    def gradients(self) -> dict[str, Tensor | None]:
        return {name: master.grad for name, master in self.masters.items()}

    def has_overflowed(self) -> bool:
        return not all(g.isfinite().all() for g in self.gradients().values() if g is not None)

    def step(self, clip: Clip | None) -> Tensor | None:
        parameters = list(self.masters.values())
        norm = None if clip is None else nn.utils.clip_grad_norm_(parameters, clip.max_norm, clip.norm_type)
        if self.arithmetic == Arithmetic():
            self.shares, self.last_weights = [], {n: p.detach().clone() for n, p in self.masters.items()}
            self.last_gradients = {n: p.grad.clone() for n, p in self.masters.items() if p.grad is not None}
        self.optimizer.step()
        self.learned |= {name for name, p in self.masters.items() if p.grad is not None and p.grad.any()}
        self._refresh()
        return norm

    def set_requires_grad(self, name: str, requires_grad: bool) -> None:
        self.working[name].requires_grad_(requires_grad)
        self.masters[name].requires_grad_(requires_grad)

    def state(self, rank: int) -> dict[str, Tensor]:
        tensors = self.buffers[rank] | {name: self.masters[first] for name, first in self.aliases.items()}
        return {key: tensors[key].detach().to("cpu", copy=True) for key in self.state_keys if key in tensors}

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        holders: list[Mapping[str, Tensor]] = [self.masters, *self.buffers]
        self.learned = set()
        for tensors in holders:
            for name in tensors.keys() & state.keys():
                tensors[name].copy_(state[name])
        self._refresh()

    def optimizer_state(self) -> dict[str, Any]:
        return map_tensors(lambda t: t.to("cpu", copy=True), self.optimizer.state_dict())

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(copy.deepcopy(state))

    def _lower_precision(self) -> None:
        for name, parameter in self.working.items():
            if (dtype := self.arithmetic.precision_at(name).param) is not None:
                parameter.data = cast_floats(parameter.data, dtype)
        for name, (owner, key) in self._buffer_owners.items():
            if (dtype := self.arithmetic.precision_at(name).buffer) is not None:
                owner._buffers[key] = cast_floats(owner._buffers[key], dtype)
        for name, precision in self.arithmetic.unit_precision.items():
            dtype = precision.param or self.arithmetic.master or torch.float32
            self.model.get_submodule(name).register_forward_pre_hook(
                lambda _, args, to=dtype: cast_floats(args, to)
            )

    @torch.no_grad()
    def _refresh(self) -> None:
        for name, master in self.masters.items():
            self.working[name].copy_(master)

    def _mounted(self) -> dict[str, Tensor]:
        return {name: getattr(owner, key) for name, (owner, key) in self._buffer_owners.items()}

    def _mount(self, rank: int) -> None:
        for name, (owner, key) in self._buffer_owners.items():
            owner._buffers[key] = self.buffers[rank][name]
