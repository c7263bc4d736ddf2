"""The forward pass: gather a unit, run it, free it, and arrange for its backward."""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .backward import BackwardPass, in_backward
from .call import Call
from .containers import map_tensors, underlying
from .isolation import outside_the_model
from .log import log_phase
from .schedule import Schedule
from .side_outputs import watchers
from .unit import CARRIED, Unit

_OTHER_MEMBERS = "other members"


@torch.compiler.disable(recursive=False)  # The module may be compiled; the engine around it is not.
def run_forward(
    module: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    forward_pass = module._fsdp_forward_pass
    call = forward_pass.open(module._fsdp_unit)
    try:
        args, kwargs = forward_pass.before(call, args, kwargs)
        return forward_pass.after(call, forward(*args, **kwargs))
    finally:
        forward_pass.close(call)


class ForwardPass:
    """A pass is one outermost call and the calls inside it. A recomputation belongs to no pass."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.backward_pass = BackwardPass(schedule)
        self.summoned: dict[Unit, Callable[[], None]] = {}  # How to save each one's edits, if any.
        self._clock = itertools.count()
        self._stack: list[Call] = []
        self._order: list[Unit] = []
        self._last_orders: dict[Unit, list[Unit]] = {}
        self._expected: list[Unit] = []
        self._previous: Unit | None = None
        # For each unit of several modules that is partly through them: the calls so far, and the last
        # of them that a backward can reach.
        self._member_calls: Counter[Unit] = Counter()
        self._last_member: dict[Unit, Call] = {}

    @property
    def is_running(self) -> bool:
        return bool(self._stack) or in_backward()

    @property
    def has_run(self) -> bool:
        return bool(self._last_orders)

    def settle(self) -> None:
        """Between passes, leave only shards, so that whoever changes them makes no copy stale."""
        if not self.is_running:
            self.schedule.drop_gathers()
            self.backward_pass.reset()
            for unit in self.schedule.units:
                unit.adopt_replacements()

    def _is_outermost(self, call: Call) -> bool:
        return call.parent is None and not in_backward()

    @torch.compiler.disable
    def open(self, unit: Unit) -> Call:
        if self.schedule.unawaited is not None:
            raise RuntimeError("Call wait() on the handle from finalize_backward before the next forward")
        if not self.is_running:
            self.backward_pass.reset(carrying=True)
        call = Call(unit, self._stack[-1] if self._stack else None, next(self._clock))
        self._stack.append(call)
        watchers.stack.append(partial(self.backward_pass.watch_outputs, call))
        return call

    @torch.compiler.disable
    def before(self, call: Call, args: Any, kwargs: Any) -> tuple[Any, Any]:
        unit, config = call.unit, call.unit.config
        outermost = self._is_outermost(call)
        if outermost:
            self._begin_pass(unit)
        log_phase("pre_forward", unit.name)
        call.earlier = None if in_backward() else self._previous
        self.backward_pass.watch_inputs(call, args)
        if outermost and config.device.type != "cpu":
            args, kwargs = map_tensors(lambda tensor: tensor.to(config.device), (args, kwargs))
        if config.precision.cast_forward_inputs or (outermost and config.cast_root_inputs):
            args, kwargs = cast_floats((args, kwargs), config.precision.param_dtype)
        self.schedule.acquire(unit, call)
        unit.release(CARRIED)
        if not in_backward():
            self._prefetch_after(unit)
        return args, kwargs

    def _begin_pass(self, unit: Unit) -> None:
        log_phase("root_pre_forward")
        self.schedule.phase = "forward"
        self._order, self._expected, self._previous = [], self._last_orders.get(unit, []), None
        for save_edits in self.summoned.values():
            save_edits()

    def _prefetch_after(self, unit: Unit) -> None:
        """Follow the user's list, or else the order of the last pass for as long as this one does."""
        for other in unit.prefetch_in_forward:
            self.schedule.start_gather(other)
        if not unit.shards:
            return
        position = len(self._order)
        self._order.append(unit)
        if position + 1 < len(self._expected) and self._expected[position] is unit:
            if unit.config.forward_prefetch and not unit.prefetch_in_forward:
                self.schedule.prefetch(self._expected[position + 1])
        else:
            self._expected = []

    @torch.compiler.disable
    def after(self, call: Call, output: Any) -> Any:
        unit = call.unit
        log_phase("post_forward", unit.name)
        output = cast_floats(_detach_from_parameters(output, unit), unit.config.precision.output_dtype)
        if self.backward_pass.watch_outputs(call, output):
            self._prepare_backward(call)
        if self._is_outermost(call):
            with outside_the_model():
                self.schedule.confirm(unit, f"finish, after {[unit.name for unit in self._order]},")
            self._last_orders[unit] = self._order
        return output

    def _prepare_backward(self, call: Call) -> None:
        unit = call.unit
        if in_backward():
            self.backward_pass.keep_recomputed(unit)
            return
        reshard = unit.config.reshard_after_forward
        if reshard is False or (reshard is None and call.parent is None):
            self.backward_pass.keep(call)
        elif unit.config.reshard_to is not None:
            with outside_the_model():
                unit.keep_slices()
        if unit.members > 1:
            call.continues, self._last_member[unit] = self._last_member.get(unit), call
        call.previous = self._previous
        if unit.shards:
            self._previous = unit

    @torch.compiler.disable
    def close(self, call: Call) -> None:
        """Runs after an exception too."""
        self._stack.pop()
        watchers.stack.pop()
        call.end = next(self._clock)
        if call.unit.members > 1 and call.unit.is_current and not in_backward():
            self._count_member(call.unit)
        call.unit.release(call)
        if self._is_outermost(call):
            for unit in list(self._member_calls):
                self._finish_members(unit)
            self.schedule.finish_gathers()

    def _count_member(self, unit: Unit) -> None:
        """A unit of several modules stays whole until all have run, or the pass ends."""
        unit.add_user(_OTHER_MEMBERS)
        self._member_calls[unit] += 1
        if self._member_calls[unit] == unit.members:
            self._finish_members(unit)

    def _finish_members(self, unit: Unit) -> None:
        del self._member_calls[unit]
        self._last_member.pop(unit, None)
        unit.release(_OTHER_MEMBERS)


def cast_floats(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def _detach_from_parameters(output: Any, unit: Unit) -> Any:
    """Copy the outputs that are views of full parameters, whose memory is about to be freed."""

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return tensor
        storage = underlying(tensor)[0].untyped_storage()
        return tensor.clone() if any(storage in full.storages for full in unit.fulls) else tensor

    return map_tensors(own, output)
