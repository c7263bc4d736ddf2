"""The backward pass: gather a unit again before its gradients are computed, and reduce them after.

A call's backward *begins* when a gradient reaches an output of the unit or of one of its layers. Autograd
runs nodes in the reverse of the order in which they were made, so the call has *ended* as soon as it
reaches anything older: an input of the call, an output of an earlier call, or the end of the graph. That
holds for frozen and unused parameters too, for which no hook would ever fire.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import Variable

from .call import Call
from .config import BackwardPrefetch
from .containers import find_tensors, underlying
from .log import log_phase
from .schedule import Schedule
from .unit import CARRIED, Unit

_RECOMPUTED = "recomputed"
_SECOND_BACKWARD = "second backward"


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _holder(call: Call) -> tuple[str, Call]:
    return ("backward", call)


class BackwardPass:
    """A pass is one `backward()`. Reentrant checkpointing nests further graph tasks inside it."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._open: list[Call] = []
        self._recomputed: Unit | None = None
        self._is_unfinished = False
        # Autograd owns these callbacks, so the entry of a task that raised disappears with the task.
        self._tasks: weakref.WeakValueDictionary[int, Callable[[], None]] = weakref.WeakValueDictionary()

    def watch_inputs(self, call: Call, args: tuple[Any, ...]) -> None:
        for arg in args:
            if isinstance(arg, torch.Tensor) and arg.grad_fn is not None and torch.is_grad_enabled():
                arg.grad_fn.register_prehook(lambda _: self._end_if(lambda other: other is call))

    def watch_outputs(self, call: Call, output: Any) -> bool:
        """Return whether a backward can reach this call."""
        if not torch.is_grad_enabled():
            return False
        tensors = [inner for tensor in find_tensors(output) for inner in underlying(tensor)]
        # Changing a view in place cuts the view's node out of the graph, but not the node of its base.
        tensors += [tensor._base for tensor in tensors if tensor._base is not None]
        nodes = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
        for node in nodes:
            node.register_prehook(lambda _: self._begin(call))
        return bool(nodes)

    def keep(self, call: Call) -> None:
        """Keep the full parameters from the forward of `call` to its backward."""
        call.unit.keepers.add(_holder(call))

    def keep_recomputed(self, unit: Unit) -> None:
        """The unit recomputed last is the first whose backward runs, so do not free it in between."""
        if self._recomputed is not None:
            self._recomputed.release(_RECOMPUTED)
        self._recomputed = unit
        unit.keepers.add(_RECOMPUTED)

    @torch.compiler.disable
    def _begin(self, call: Call) -> None:
        task = torch._C._current_graph_task_id()
        if call.task == task or call.end == float("inf"):
            return
        if call.parent is not None:
            self._begin(call.parent)  # Where both return the same tensor, the inner hook fires first.
        self._join_task(call, task)
        call.task = task
        self.keep(call)  # A later call of the same unit is about to end, and must not free it.
        self._end_if(lambda other: other.start > call.end)
        log_phase("pre_backward", call.unit.name)
        if torch.is_grad_enabled():  # create_graph=True: the new graph reads the weights without warning.
            call.unit.keepers.add(_SECOND_BACKWARD)
        self._open.append(call)
        if call.unit.config.unshard_in_backward:
            self._schedule.acquire(call.unit, _holder(call))
        for unit in call.unit.prefetch_in_backward:
            self._schedule.start_gather(unit)
        self._prefetch(call, BackwardPrefetch.BACKWARD_PRE)

    def _prefetch(self, call: Call, moment: BackwardPrefetch) -> None:
        if call.unit.config.backward_prefetch is not moment or call.unit.prefetch_in_backward:
            return
        following = call.previous if moment is BackwardPrefetch.BACKWARD_PRE else call.earlier
        if following is not None and following.config.unshard_in_backward:
            self._schedule.prefetch(following)

    def _join_task(self, call: Call, task: int) -> None:
        if task in self._tasks:
            return
        if not self._tasks:
            self.recover()
            self._is_unfinished = True
            self._schedule.phase, self._schedule.is_finalized = "backward", False
        self._tasks[task] = callback = partial(self._end_task, task, call.unit, torch.is_grad_enabled())
        Variable._execution_engine.queue_callback(callback)

    @torch.compiler.disable
    def _end_if(self, has_ended: Callable[[Call], bool]) -> None:
        for call in [call for call in reversed(self._open) if has_ended(call)]:
            log_phase("post_backward", call.unit.name)
            self._open.remove(call)
            call.unit.keepers.discard(_RECOMPUTED)
            if call.continues is not None:
                self.keep(call.continues)
                call.unit.release(_holder(call))
                call.unit.owe_gradients()  # In case the other call's backward never comes.
                continue
            if not call.unit.config.reshard_after_backward and call.unit.is_current:
                call.unit.carry()
            call.unit.release(_holder(call))
            self._prefetch(call, BackwardPrefetch.BACKWARD_POST)
            self._schedule.collect_gradients(call.unit)

    @torch.compiler.disable
    def _end_task(self, task: int, first_unit: Unit, builds_graph: bool) -> None:
        self._end_if(lambda call: call.task == task)
        del self._tasks[task]
        if self._tasks:
            return
        log_phase("root_post_backward")
        schedule = self._schedule
        self._collect_the_rest()
        schedule.confirm(first_unit, "finish")
        if schedule.is_last_backward and not schedule.finalizes_manually:
            schedule.finish_reductions()
        schedule.finish_gathers()
        self._is_unfinished = False
        if not builds_graph:
            self._reshard()
        schedule.run_gradient_hooks()

    def finalize(self) -> None:
        """Start what the end of a backward would, had it had the present settings."""
        self.recover()
        self._collect_the_rest()
        self._reshard()

    def _collect_the_rest(self) -> None:
        for unit in self._schedule.units:
            if unit.has_gradients_to_collect:  # For example from a microbatch before the last.
                self._schedule.collect_gradients(unit)

    def _reshard(self) -> None:
        for unit in self._schedule.units:
            if unit.config.reshard_after_backward:
                unit.release(CARRIED)
            unit.release_keepers(but=CARRIED)

    def recover(self) -> None:
        """Clear away a backward that raised, if the last one did."""
        if not self._is_unfinished:
            return
        self._is_unfinished = False
        self._open.clear()
        self._tasks.clear()
        self._schedule.abandon()
        for unit in self._schedule.units:
            unit.discard_gradients()
            unit.reset()

    def reset(self, *, carrying: bool = False) -> None:
        """Free what earlier passes kept. Their graphs stay valid: a backward gathers what it needs."""
        self.recover()
        for unit in self._schedule.units:
            unit.reset(keeper=_SECOND_BACKWARD, carrying=carrying)
