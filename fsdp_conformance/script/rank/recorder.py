"""The script's own run: reports each step, and keeps its tensors for the shadow."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fsdp_conformance.observe.memory import local_piece
from fsdp_conformance.observe.records import Collective
from fsdp_conformance.script.invariants import name_some
from fsdp_conformance.script.rank import lines
from fsdp_conformance.script.rank.growth import Growth
from fsdp_conformance.script.rank.host_copies import digest, fingerprint, read
from fsdp_conformance.script.rank.layout import CannotFollow
from fsdp_conformance.script.rank.loop import Enough, Loop, Stepping
from fsdp_conformance.script.rank.models import Call, largest_unit, plain_name
from fsdp_conformance.script.rank.origins import Origins, report_size_while_building
from fsdp_conformance.script.rank.practices import Practices
from fsdp_conformance.script.rank.snapshots import Forward, Snapshot, Store, generator_states
from fsdp_conformance.script.records import (
    Blame,
    Costs,
    Finding,
    Fingerprint,
    Job,
    PieceStep,
    Step,
    Unchecked,
)
from fsdp_conformance.script.rules import COMPARED, Rule

_NEED_LAYOUT = (Rule.START, Rule.REPLICAS, Rule.TRAINED, Rule.TIES, Rule.FINITE, *COMPARED)


class Recorder(Loop):
    def __init__(
        self, job: Job, rank: int, send: Callable[[object], None], finish: Callable[[], None]
    ) -> None:
        super().__init__(job, rank, send, finish)
        self._store, self._origins, self._growth = Store(job, rank), Origins(), Growth(job.device)
        self._report_size: Callable[[], None] | None = report_size_while_building(send)
        self._practices = Practices(self)
        self._forwards: list[Forward] = []
        self._batches: list[tuple[tuple[int, ...], Fingerprint, str]] = []
        self._traffic: Counter[str] = Counter()
        self._traffic_before_step = 0
        self._started: set[str] = set()
        self._before: dict[int, Tensor] = {}
        self._used: dict[int, Tensor] = {}

    def install(self) -> None:
        super().install()
        self._practices.install()

    def count(self, collective: Collective) -> None:
        if not self.is_probing:
            self._traffic[collective.kind] += collective.nbytes

    def before_clipping(self, parameters: list[Tensor]) -> None:
        self._practices.before_clipping(parameters)

    def before_sharding(self, call: Call, modules: list[nn.Module], options: dict[str, Any]) -> None:
        self._practices.before_sharding()
        if self._report_size is not None:
            self._report_size()
            self._report_size = None
        if options.get("sync_module_states"):
            self._origins.forget(modules)
        self._origins.remember(call, modules)

    def after_sharding(self, call: Call) -> None:
        if altered := list(self._origins.altered_by(call)):
            what = f"Sharding changed the values of {name_some(altered)}."
            remedy = "Report it to the engine's authors."
            self.send(Finding(Rule.START, Blame.ENGINE, what, remedy, self.step, (self.rank,), call.line))

    def on_new_model(self) -> None:
        self._refresh_layout(may_communicate=False)

    def before_forward(self, call: Call, arguments: Any) -> None:
        inputs = fingerprint(arguments)
        self._forwards.append(Forward(inputs, generator_states(self.job.device)))
        if torch.is_grad_enabled():
            self._batches.append((call.group, inputs, lines.current_line()))

    def run_backward(self, backward: Callable[[], None]) -> None:
        self._practices.look_for_cleared_gradients()
        backward()

    def before_step(self, stepping: Stepping) -> None:
        held = [each for each in stepping.parameters() if _has_values(each)]
        self._before = {id(parameter): read(parameter) for parameter in held}
        self._used = self.gradients_of(held)
        self._traffic_before_step = self._traffic.total()

    def after_step(self, stepping: Stepping) -> None:
        peak = 0 if self.job.device == "cpu" else torch.accelerator.max_memory_allocated()
        self._refresh_layout(may_communicate=not self.in_backward)
        self._practices.after_step(stepping)
        snapshot = self._snapshot(stepping)
        self._store.save((stepping.index, stepping.number), snapshot)
        self.send(self._describe(stepping, snapshot, peak))
        self._forwards, self._batches, self._before, self._used = [], [], {}, {}
        self._traffic.clear()
        if peak:
            self._forget_own_peak()
        if stepping.number >= self.job.steps:
            self.finish()
            raise Enough

    def _forget_own_peak(self) -> None:
        if sum(self.steps.values()) == 0:  # the first step is when the check gathers
            torch.accelerator.reset_peak_memory_stats()

    def _refresh_layout(self, *, may_communicate: bool) -> None:
        self.is_probing = True
        try:
            self.layout.refresh(wrappers_hide_shapes=True, may_communicate=may_communicate)
        except CannotFollow as why:
            self.send(Unchecked(_NEED_LAYOUT, str(why)))
        finally:
            self.is_probing = False

    def _snapshot(self, stepping: Stepping) -> Snapshot:
        by_name, pieces = self.layout.by_name, self.layout.pieces()
        new = {name: pair for name, pair in pieces.items() if name not in self._started}
        self._started |= new.keys()
        first = {id(p): self._before.get(id(p)) for p, _ in new.values() if _has_values(p)}
        owners = {id(parameter): parameter for parameter, _ in new.values()}
        start = by_name({key: read(owners[key]) if v is None else v for key, v in first.items()})
        raw = {key: value for key, value in self.raw_gradients.items() if key in self._before}
        return Snapshot(
            self.backwards,
            self._forwards,
            {name: (piece.numel, piece.whole) for name, (_, piece) in new.items()},
            start,
            by_name(self._before),
            None if self.in_backward else by_name(raw),
            by_name(self._used),
            by_name({id(each): read(each) for each in stepping.parameters() if id(each) in self._before}),
            self._traffic.total() > self._traffic_before_step,
        )

    def _describe(self, stepping: Stepping, snapshot: Snapshot, peak: int) -> Step:
        pieces = self.layout.pieces()
        sizes = {name: piece.numel for name, (_, piece) in pieces.items()}
        units = self.models.unit_of(sizes)
        groups = [group for member in stepping.members for group in member.param_groups]
        rates = {id(parameter): group.get("lr", 0) for group in groups for parameter in group["params"]}
        stepped = {
            name: PieceStep(
                pieces[name][1].place,
                digest(before),
                digest(snapshot.after[name]),
                is_managed=name in units,
                has_gradient=name in snapshot.used and bool(snapshot.used[name].any()),
                was_finite=_is_finite(before),
                is_finite=_is_finite(snapshot.after[name]),
                dtype=str(before.dtype).removeprefix("torch."),
                learning_rate=_as_float(rates[id(pieces[name][0])]),
            )
            for name, before in snapshot.before.items()
            if len(before)
        }
        is_foreign = any(not self.layout.pieces_of(parameter) for parameter in stepping.parameters())
        parameters, visible = self.layout.parameters(), os.getenv("CUDA_VISIBLE_DEVICES", "")
        state = {id(v): v for member in stepping.members for v in tree_leaves(list(member.state.values()))}
        return Step(
            stepping.index,
            stepping.number,
            lines.current_line(),
            stepped,
            [name for name, values in self.layout.by_name(self.raw_gradients).items() if values.any()],
            stepping.made_at,
            is_foreign and stepping.calls_before < len(self.models.calls),
            self._batches,
            self._practices.epoch_repeated_at,
            dict(
                self._origins.of(self.models, {n: piece for n, (_, piece) in pieces.items()}, snapshot.start)
            ),
            self._unset_buffers() if snapshot.start else [],
            self._practices.emptied_at,
            frozenset((visible, each.device.index) for each in parameters if each.device.type != "cpu"),
            self._growth.measure() if stepping.index == 0 else None,
            Costs(
                peak,
                self._device_bytes(parameters),
                self._device_bytes(parameter.grad for parameter in parameters if parameter.is_leaf),
                self._device_bytes(state.values()),
                dict(self._traffic),
                largest_unit(sizes, units),
            ),
        )

    def _unset_buffers(self) -> list[str]:
        """In deterministic mode, PyTorch fills new memory with NaN."""
        return [
            plain_name(prefix, name)
            for prefix, root in self.models.roots().items()
            for name, buffer in root.named_buffers()
            if _has_values(buffer) and bool(read(buffer).isnan().all()) and buffer.numel()
        ]

    def _device_bytes(self, tensors: Iterable[object]) -> int:
        local = (local_piece(tensor) for tensor in tensors if isinstance(tensor, Tensor))
        return sum(
            each.numel() * each.element_size() for each in local if each.device.type == self.job.device
        )


def _has_values(tensor: Tensor) -> bool:
    local = local_piece(tensor)
    is_plain = type(local) in (Tensor, nn.Parameter) and local.layout is torch.strided
    return is_plain and not local.is_meta and (not local.numel() or local.untyped_storage().nbytes() > 0)


def _is_finite(values: Tensor) -> bool:
    return values.element_size() < 2 or bool(values.isfinite().all())


def _as_float(rate: float | Tensor) -> float:
    return float(read(rate) if isinstance(rate, Tensor) else rate or 0)
