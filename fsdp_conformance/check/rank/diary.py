"""Keeps a rank's journal: for every step, what went into it and what came out. All of it is cheap."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from fsdp_conformance.check.journal import Buffers, Fingerprint, LoaderEnded, Moment, Sketch
from fsdp_conformance.check.rank import entry_points, lines
from fsdp_conformance.check.rank.draws import Draws
from fsdp_conformance.check.rank.epochs import Epochs
from fsdp_conformance.check.rank.host_copies import fingerprint, glimpse, shapes_in
from fsdp_conformance.check.rank.loop import Loop, Stepping, as_float
from fsdp_conformance.check.rank.loss_terms import watch_terms
from fsdp_conformance.check.rank.models import ShardingCall
from fsdp_conformance.check.rank.restarts import Restarts
from fsdp_conformance.check.rank.samples import Sampler
from fsdp_conformance.check.rank.saves import Saves
from fsdp_conformance.check.rank.schedules import Schedules
from fsdp_conformance.check.rank.scores import Scores
from fsdp_conformance.check.rank.state import digest_own_buffers, sketch_buffers, sketch_state
from fsdp_conformance.check.records import Evidence
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.imports.patching import intercept

_SETTINGS = ("lr", "weight_decay", "momentum", "betas")
#: Losses are weighed in this many steps.
_WEIGHED_STEPS = 32
#: A script that saves all the time has its state sketched after this many of its last saves.
_SKETCHED_STEPS = 64


class Diary:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._leg = loop, loop.job.leg
        self.sampler, self.scores, self.schedules = Sampler(loop), Scores(loop), Schedules(loop)
        self._draws, self._restarts, self._saves = Draws(loop), Restarts(loop), Saves(loop, self.sampler)
        self._fed: list[Fingerprint] = []
        self._shapes: list[tuple[int, ...]] = []
        self._group: tuple[int, ...] = ()
        self._fetched: Fingerprint = ()
        self._glimpse: tuple[float, ...] = ()
        self._begins_epoch = False
        self._buffers: dict[str, Sketch] = {}
        self._has_run: set[int] = set()
        self._told: set[Evidence] = set()

    def install(self) -> None:
        for each in (
            self._draws,
            self._restarts,
            self._saves,
            self.scores,
            self.schedules,
            Epochs(self._loop),
        ):
            each.install()
        intercept(_BaseDataLoaderIter, "__next__", self._fetch)
        for name in ("set_gradient_divide_factor", "set_reduce_scatter_divide_factor"):
            if hasattr(owner := entry_points.module_class(), name):
                intercept(owner, name, functools.partial(self._after, Evidence.DIVIDE_FACTOR))
        if self._leg:
            register = nn.modules.module.register_module_forward_pre_hook
            self._calls = register(lambda module, _: self._has_run.add(id(module)))

    def before_forward(self, call: ShardingCall, arguments: Any, inputs: Fingerprint) -> None:
        modules = [each for top in call.modules for each in top.modules()] if not self._loop.steps else []
        if any(isinstance(each, nn.modules.batchnorm._BatchNorm) and each.training for each in modules):
            self._tell(Evidence.BATCH_NORM)
        if not torch.is_grad_enabled():
            self.scores.before_evaluation(self._fetched, arguments)
            if not any(module.training for module in call.modules) and call.is_trainable:
                self._forget()  # what has been fetched and drawn was for the evaluation
            return
        if not self._fed:
            with self._loop.observing(Rule.RESUME, Rule.WORLD_SIZE):
                self._begin_step(arguments)
        self._fed.append(inputs)
        self._shapes, self._group = shapes_in(arguments) + self._shapes, call.group

    def _begin_step(self, arguments: Any) -> None:
        loop, self._glimpse = self._loop, glimpse(arguments)
        if self._is_state_due():
            self._buffers = sketch_buffers(loop)
        if not self._leg and loop.step <= loop.job.steps and (digests := digest_own_buffers(loop)):
            loop.send(Buffers(loop.step, digests))

    def before_backward(self, losses: Any) -> None:
        if self._loop.step <= _WEIGHED_STEPS and not self._leg:
            with self._loop.observing(Rule.WORLD_SIZE):
                watch_terms(self._loop, losses, next((shape[0] for shape in self._shapes if shape), 0))

    def before_step(self, stepping: Stepping) -> None:
        loop = self._loop
        if stepping.number != loop.step:  # another optimizer has begun this step
            return
        self._draws.finish_step()
        loop.send(self._moment())
        if self._leg and self._is_state_due():
            self._calls.remove()
            with loop.observing(Rule.RESUME):
                loop.send(sketch_state(loop, self._buffers, self._has_run))
        if self._leg and loop.step == self._leg.stop_before:
            self._restarts.await_saves()
            loop.stop()
        self._fed, self._shapes, self._buffers = [], [], {}
        self._forget()

    def after_step(self, stepping: Stepping, start: Mapping[str, Tensor]) -> None:
        with self._loop.observing(Rule.EXPORTS, Rule.RESUME):
            self.sampler.after_step(max(stepping.number, self._loop.step - 1), start)

    def _is_state_due(self) -> bool:
        """Any rank may be the only one that saves, so each goes by the steps that it is told."""
        if self._leg is None:
            return False
        step, last = self._loop.step, self._leg.stop_before
        return step <= 2 or step == last or (step in self._leg.saves and step > last - _SKETCHED_STEPS)

    def _forget(self) -> None:
        self._fetched, self._begins_epoch = (), False
        self._draws.forget()

    def _moment(self) -> Moment:
        settings = {
            f"{key} of group {index} in optimizer {number}": as_float(
                group[key][0] if isinstance(group[key], tuple | list) else group[key]
            )
            for number, optimizer in enumerate(self._loop.optimizers())
            for index, group in enumerate(optimizer.param_groups)
            for key in _SETTINGS
            if isinstance(group.get(key), int | float | Tensor | tuple | list)
        }
        return Moment(
            self._loop.step,
            time.time(),
            tuple(self._fed),
            frozenset(self._shapes),
            self._group,
            self._fetched,
            self._begins_epoch or self._draws.has_shuffled,
            self._draws.reshuffled_alike_at,
            self._draws.by_line,
            frozenset(self._draws.first_states),
            settings,
            self._glimpse,
        )

    def _fetch(self, fetch: Callable[[], Any], iterator: Any) -> Any:
        is_first = not iterator._num_yielded
        try:
            batch = fetch()
        except StopIteration:
            sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
            if not isinstance(sampler, DistributedSampler) and not lines.is_in_even_loop():
                self._loop.send(LoaderEnded(self._loop.step))
            raise
        with self._loop.observing(Rule.RESUME):
            self._fetched, self._begins_epoch = fingerprint(batch), self._begins_epoch or is_first
        return batch

    def _after(self, evidence: Evidence, call: Callable[[], None], *_: Any) -> None:
        call()
        self._tell(evidence)

    def _tell(self, evidence: Evidence) -> None:
        if evidence not in self._told:
            self._told.add(evidence)
            self._loop.send(evidence)
