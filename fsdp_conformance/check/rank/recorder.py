"""A run of the script on its own engine: reports its steps, and keeps the first ones' tensors for the shadow.

The first steps are watched closely. After those, only what is cheap goes on in every step, and the steps that
are described in full grow further and further apart.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fsdp_conformance import sim
from fsdp_conformance.check.invariants import name_some
from fsdp_conformance.check.journal import Fingerprint
from fsdp_conformance.check.rank import description, lines
from fsdp_conformance.check.rank.diary import Diary
from fsdp_conformance.check.rank.growth import Growth
from fsdp_conformance.check.rank.host_copies import digest, fingerprint, has_values, read
from fsdp_conformance.check.rank.layout import CannotFollow
from fsdp_conformance.check.rank.limit import StepLimit
from fsdp_conformance.check.rank.loop import Loop, Stepping, as_float
from fsdp_conformance.check.rank.models import ShardingCall
from fsdp_conformance.check.rank.origins import Origins, report_size_while_building
from fsdp_conformance.check.rank.practices import Practices
from fsdp_conformance.check.rank.races import watch_races
from fsdp_conformance.check.rank.setup import SetupWatcher
from fsdp_conformance.check.rank.snapshots import RecordedForward, Snapshot, Store, generator_states
from fsdp_conformance.check.rank.unset_memory import mark_unset_memory, why_unmarked
from fsdp_conformance.check.records import (
    Blame,
    Evidence,
    Finding,
    Job,
    Purpose,
    Step,
    Unchecked,
)
from fsdp_conformance.check.rules import COMPARED, Rule
from fsdp_conformance.observe.memory import local_piece
from fsdp_conformance.observe.records import Collective

_NEED_LAYOUT = (Rule.START, Rule.REPLICAS, Rule.TRAINED, Rule.TIES, Rule.FINITE, Rule.SAVES, *COMPARED)
#: After a later step that is described, this share of the steps so far is passed over.
_GAP = 0.125
#: A power of two, so that no gradient is rounded.
_ENLARGEMENT = 2.0**20
_WITH_DIARY = (Purpose.FIRST, Purpose.PREEMPTED, Purpose.RESUMED, Purpose.ODD_RANKS)


class Recorder(Loop):
    def __init__(
        self,
        job: Job,
        rank: int,
        send: Callable[[object], None],
        stop: Callable[[], NoReturn],
        limit: StepLimit,
    ) -> None:
        super().__init__(job, rank, send, stop)
        self._limit, self._store = limit, Store(job, rank) if job.purpose is Purpose.FIRST else None
        self._origins, self._growth = Origins(), Growth(job.device)
        self._practices, self._setup = Practices(self), SetupWatcher(self.models)
        self._diary = Diary(self) if job.purpose in _WITH_DIARY else None
        self._marks_memory = job.device != sim.DEVICE_TYPE
        self._report_size: Callable[[], None] | None = report_size_while_building(send)
        self._is_close, self._close_observers = True, ExitStack()
        #: For each optimizer, the next step that is described.
        self._due: Counter[int] = Counter()
        self._forwards: list[RecordedForward] = []
        self._batches: list[tuple[tuple[int, ...], Fingerprint, str]] = []
        self._traffic: Counter[str] = Counter()
        self._traffic_before_step = self._evaluated_at = 0
        self._first_buffers = ""
        self._started: set[str] = set()
        self._before: dict[int, Tensor] = {}
        self._used: dict[int, Tensor] = {}

    @property
    def reads_gradients(self) -> bool:
        return self._is_close or any(self.steps[index] + 1 >= due for index, due in self._due.items())

    def install(self) -> None:
        super().install()
        self._practices.install()
        if self._diary:
            self._diary.install()
        if self._marks_memory:
            mark_unset_memory(True)
        if self.job.purpose is not Purpose.FIRST:
            return
        if self.job.device == sim.DEVICE_TYPE and not self.job.waivers.cover(Rule.RACES):
            self._close_observers.enter_context(watch_races(self.rank, lambda: self.step, self.send))

    def close(self) -> None:
        self._is_close = False
        self._close_observers.close()

    def finish(self) -> None:
        if self._diary:
            self._diary.schedules.report()

    def between_steps(self) -> None:
        if self._limit.is_reached(self.step - 1):
            self.stop()
        if self.step > self.job.steps:
            self.close()

    def count(self, collective: Collective) -> None:
        if not self.is_probing:
            self._traffic[collective.kind] += collective.nbytes
            if self._diary:
                self._diary.scores.count(collective)
        if self.in_backward:
            self._setup.note_reduction(collective)

    def compared_with_best(self, score: object) -> None:
        if self._diary:
            self._diary.scores.note(score)

    def before_backward(self, losses: Any) -> None:
        if self._diary:
            self._diary.before_backward(losses)

    def before_clipping(self, parameters: list[Tensor]) -> None:
        self._practices.before_clipping(parameters)

    def after_clipping(self, norm: object) -> None:
        self._practices.after_clipping(norm)

    def before_sharding(self, call: ShardingCall, modules: list[nn.Module], options: dict[str, Any]) -> None:
        self._practices.before_sharding()
        if self._report_size is not None:
            self._report_size()
            self._report_size = None
        if options.get("sync_module_states"):
            self._origins.forget(modules)
        self._origins.remember(call, modules)
        if self._diary:
            self._diary.sampler.before_sharding(modules)

    def after_sharding(self, call: ShardingCall) -> None:
        if altered := list(self._origins.altered_by(call)):
            what = f"Sharding changed the values of {name_some(altered)}."
            remedy = "Report it to the engine's authors."
            self.send(Finding(Rule.START, Blame.ENGINE, what, remedy, self.step, (self.rank,), call.line))

    def on_new_model(self) -> None:
        self._refresh_layout(may_communicate=False)
        if not self.steps:
            self._setup.watch_layers()
        if not self.backwards:
            self._first_buffers = "-".join(map(digest, description.buffers_of(self.models).values()))

    def before_forward(self, call: ShardingCall, arguments: Any) -> None:
        is_training = torch.is_grad_enabled()
        if self._marks_memory:
            self._marks_memory = False
            if unchecked := why_unmarked():
                self.send(unchecked)
            mark_unset_memory(False)
        if self.step > self.job.steps:  # An evaluation can be long, and its trace with it.
            self.close()
        inputs = fingerprint(arguments) if self._is_close or is_training else ()
        if self._is_close:
            self._forwards.append(RecordedForward(inputs, generator_states(self.job.device)))
        if self._diary:
            self._diary.before_forward(call, arguments, inputs)
        if is_training:
            self._batches.append((call.group, inputs, lines.current_line()))
        elif self._evaluated_at != self.step and call.is_trainable:
            self._evaluated_at = self.step
            self.send(Evidence.EVALUATION)

    def run_backward(self, backward: Callable[[], None]) -> None:
        self._practices.look_for_cleared_gradients()
        # Copies of shards, such as master weights, get their gradients from the script and not from autograd.
        waiting = {name: each for name, each in self.loose.items() if each.is_leaf and each.grad is None}
        backward()
        for name, parameter in waiting.items():
            if parameter.grad is not None:
                self.layout.add(name, parameter)
        if self.backwards == self.job.enlarged_backward:
            for parameter in self.model_parameters():
                if parameter.is_leaf and parameter.grad is not None:
                    local_piece(parameter.grad).data.mul_(_ENLARGEMENT)

    def before_step(self, stepping: Stepping) -> None:
        if self._diary:
            self._diary.before_step(stepping)
        if self._describes(stepping):
            held = [each for each in stepping.parameters() if has_values(each)]
            self._before = {id(parameter): read(parameter) for parameter in held}
            self._used = self.gradients_of(held)
            self._traffic_before_step = self._traffic.total()

    def after_step(self, stepping: Stepping) -> None:
        peak = 0 if self.job.device == "cpu" else torch.accelerator.max_memory_allocated()
        if self._describes(stepping):
            self._refresh_layout(may_communicate=not self.in_backward)
        self._practices.after_step(stepping)
        snapshot = self._snapshot(stepping) if self._describes(stepping) else None
        if self._diary:
            self._diary.after_step(stepping, snapshot.start if snapshot else {})
        if snapshot:
            if self._is_close and self._store is not None:
                self._store.save((stepping.index, stepping.number), snapshot)
            self.send(self._describe(stepping, snapshot, peak))
            self._due[stepping.index] = stepping.number + 1 + int(_GAP * stepping.number)
            self._forwards, self._batches, self._before, self._used = [], [], {}, {}
        self._traffic.clear()
        if not self.steps.total():
            self.send(self._setup.describe(self.layout.parameters()))
            if peak:  # the first step is when the check gathers
                torch.accelerator.reset_peak_memory_stats()
        self._limit.note_step(max(stepping.number, self.step - 1))

    def _describes(self, stepping: Stepping) -> bool:
        return self._is_close or stepping.number >= self._due[stepping.index]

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
        first = {id(p): self._before.get(id(p)) for p, _ in new.values() if has_values(p)}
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
            [as_float(group.get("lr")) for group in stepping.optimizer.param_groups],
        )

    def _describe(self, stepping: Stepping, snapshot: Snapshot, peak: int) -> Step:
        pieces = {name: piece for name, (_, piece) in self.layout.pieces().items()}
        is_foreign = any(not self.layout.pieces_of(parameter) for parameter in stepping.parameters())
        gradients = (*self.layout.by_name(self.raw_gradients).items(), *snapshot.used.items())
        # Fresh device memory is NaN.
        buffers = description.buffers_of(self.models) if snapshot.start else {}
        return Step(
            optimizer=stepping.index,
            number=stepping.number,
            line=lines.current_line(),
            backwards=self.backwards,
            pieces=description.describe_pieces(self, stepping, snapshot),
            with_gradient=list(dict.fromkeys(name for name, values in gradients if values.any())),
            awaiting_step=description.awaiting_step(self),
            made_at=stepping.made_at,
            is_stale=is_foreign and stepping.calls_before < len(self.models.calls),
            batches=self._batches,
            epoch_repeated_at=self._practices.epoch_repeated_at,
            origins=dict(self._origins.of(self.models, pieces, snapshot.start)),
            first_buffers=self._first_buffers if snapshot.start else "",
            unset_buffers=[name for name, values in buffers.items() if values.isnan().all()],
            emptied_at=self._practices.emptied_at,
            devices=description.devices_in_use(self),
            memory=self._growth.measure(stepping.number) if stepping.index == 0 else None,
            costs=description.describe_costs(self, stepping, peak, dict(self._traffic)),
        )
