"""Follows the script's training loop from outside: shardings, forwards, backwards and optimizer steps."""

import functools
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, optimizer

from fsdp_conformance.check.rank import entry_points, lines
from fsdp_conformance.check.rank.host_copies import read
from fsdp_conformance.check.rank.layout import PieceLayout
from fsdp_conformance.check.rank.loose import name_loose
from fsdp_conformance.check.rank.models import Models, ShardingCall, data_parallel_ranks
from fsdp_conformance.check.records import Evidence, Job, Stepped, Unchecked
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.imports.patching import intercept
from fsdp_conformance.observe.records import Collective

_SECONDS_BETWEEN_SIGNS = 0.25


@dataclass(frozen=True)
class Stepping:
    """An optimizer in the middle of a step."""

    optimizer: Optimizer
    #: Optimizers are numbered in the order of their first steps, and steps from 1.
    index: int
    number: int
    made_at: str
    #: How many sharding calls there had been when it was made.
    calls_before: int
    #: Itself, and the optimizers that it has stepped in turn, if it is only a container.
    members: list[Optimizer]

    def parameters(self) -> list[Tensor]:
        return held_by(self.optimizer)


def held_by(holder: Optimizer) -> list[Tensor]:
    return [parameter for group in holder.param_groups for parameter in group["params"]]


def as_float(value: float | Tensor | None) -> float:
    return float(read(value) if isinstance(value, Tensor) else value or 0)


class Loop:
    """A subclass fills in what happens at each event."""

    def __init__(
        self, job: Job, rank: int, send: Callable[[object], None], stop: Callable[[], NoReturn]
    ) -> None:
        self.job, self.rank, self.send, self.stop = job, rank, send, stop
        self.models = Models()
        self.layout = PieceLayout(self.models)
        self.backwards = 0
        self.steps: Counter[int] = Counter()
        #: The gradients as the last backward left them, by the id of their parameter.
        self.raw_gradients: dict[int, Tensor] = {}
        self.clipped_at = ""
        #: The optimizers' parameters that belong to no sharded model, by name.
        self.loose: dict[str, Tensor] = {}
        self._has_new_optimizer = False
        self._blinded: set[tuple[Rule, ...]] = set()
        self._last_sign_of_life = 0.0
        #: While the check itself makes the engine communicate.
        self.is_probing = False
        self._backward_depth = self._step_depth = 0
        self._made: weakref.WeakKeyDictionary[Optimizer, tuple[str, int]] = weakref.WeakKeyDictionary()
        self._order: list[weakref.ref[Optimizer]] = []
        #: Also those inside a container.
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepping: Stepping | None = None

    @property
    def step(self) -> int:
        """The one that is being worked on."""
        return max(self.steps.values(), default=0) + 1

    @property
    def in_backward(self) -> bool:
        return self._backward_depth > 0

    @property
    def reads_gradients(self) -> bool:
        return True

    def between_steps(self) -> None:
        """The script begins work on a step. Whatever followed the last one, such as a save, is over."""

    def count(self, collective: Collective) -> None: ...

    def before_sharding(
        self, call: ShardingCall, modules: list[nn.Module], options: dict[str, Any]
    ) -> None: ...

    def after_sharding(self, call: ShardingCall) -> None: ...

    def before_forward(self, call: ShardingCall, arguments: Any) -> None: ...

    def compared_with_best(self, score: object) -> None: ...

    def on_new_model(self) -> None: ...

    def before_backward(self, losses: Any) -> None: ...

    def run_backward(self, backward: Callable[[], None]) -> None:
        backward()

    def before_clipping(self, parameters: list[Tensor]) -> None: ...

    def after_clipping(self, norm: object) -> None: ...

    def before_step(self, stepping: Stepping) -> None: ...

    def after_step(self, stepping: Stepping) -> None: ...

    def install(self) -> None:
        entry_points.watch(self._sharding)
        intercept(torch.autograd, "backward", self._backward)
        intercept(Optimizer, "__init__", self._make_optimizer)
        for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
            setattr(
                nn.utils, name, self._watching_clip(getattr(nn.utils, name), name == "clip_grads_with_norm_")
            )
        if hasattr(entry_points.wrapper_class(), "clip_grad_norm_"):
            intercept(entry_points.wrapper_class(), "clip_grad_norm_", self._clip_wrapper)
        optimizer.register_optimizer_step_pre_hook(self._enter_step)
        optimizer.register_optimizer_step_post_hook(self._leave_step)

    def close(self) -> None:
        """The script has ended, or is stopped."""

    def finish(self) -> None:
        """The script has ended by itself."""

    @contextmanager
    def observing(self, *rules: Rule) -> Iterator[None]:
        """For code that only looks at the script's objects, which can be anything, and must not end it."""
        try:
            yield
        except Exception as error:
            if rules not in self._blinded:
                self._blinded.add(rules)
                where = lines.current_line()
                self.send(Unchecked(rules, f"`check` could not follow the script at {where}: {error!r}"))

    def discover(self) -> None:
        has_new_model = self.models.discover()
        if self._has_new_optimizer and self.models.calls:
            self._has_new_optimizer = False
            # An optimizer from before the sharding holds parameters that have been replaced.
            current = [each for each in self.optimizers() if self._made[each][1]]
            held = {id(parameter): parameter for each in current for parameter in held_by(each)}
            unknown = [parameter for parameter in held.values() if not self.layout.pieces_of(parameter)]
            self.loose = name_loose(unknown, self.models)
            has_new_model |= bool(self.loose)
        if has_new_model:
            self.on_new_model()

    def optimizers(self) -> list[Optimizer]:
        return [each for each in self._made if hasattr(each, "param_groups")]

    def has_stepped(self, which: Optimizer) -> bool:
        return which in self._stepped

    def gradients_of(self, parameters: list[Tensor]) -> dict[int, Tensor]:
        """Those that are laid out like their parameter. One that awaits its reduction is not."""
        found = {}
        for parameter in parameters:
            gradient = parameter.grad if parameter.is_leaf else None
            alike = getattr(gradient, "placements", None) == getattr(parameter, "placements", None)
            if gradient is not None and alike and gradient.shape == parameter.shape:
                found[id(parameter)] = read(gradient.to_dense() if gradient.is_sparse else gradient)
        return found

    def model_parameters(self) -> list[Tensor]:
        shown = [parameter for root in self.models.roots().values() for parameter in root.parameters()]
        return list({id(each): each for each in (*self.layout.parameters(), *shown)}.values())

    @contextmanager
    def _sharding(self, modules: list[nn.Module], options: dict[str, Any]) -> Iterator[list[nn.Module]]:
        call = ShardingCall(data_parallel_ranks(options), lines.current_line())
        self.before_sharding(call, modules, options)
        called: list[nn.Module] = []
        yield called
        call.complete(options, called)
        self.models.calls.append(call)
        self.after_sharding(call)
        for module in called:
            hook = functools.partial(self._forward, call)
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)

    def _forward(self, call: ShardingCall, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.in_backward:
            if time.monotonic() - self._last_sign_of_life > _SECONDS_BETWEEN_SIGNS:
                self._last_sign_of_life = time.monotonic()
                self.send(Evidence.SIGN_OF_LIFE)
            self.discover()
            if self.models.is_outermost(module):
                if torch.is_grad_enabled():
                    self.between_steps()
                self.before_forward(call, (args, kwargs))

    def _backward(self, backward: Callable[[], None], losses: Any = (), *_: Any) -> None:
        self._backward_depth += 1
        try:
            if self._backward_depth > 1:  # reentrant checkpointing
                return backward()
            self.discover()
            self.between_steps()
            self.send(Evidence.BACKWARD)
            self.backwards += 1
            self.raw_gradients, self.clipped_at = {}, ""
            self.before_backward(losses)
            self.run_backward(backward)
            if self.reads_gradients:
                self.raw_gradients = self.gradients_of(self.model_parameters())
        finally:
            self._backward_depth -= 1

    def _make_optimizer(self, make: Callable[[], None], made: Optimizer, *_: Any) -> None:
        make()
        self._made[made] = lines.current_line(), len(self.models.calls)
        self._has_new_optimizer = True

    def _watching_clip(self, clip: Callable[..., Any], is_given_the_norm: bool) -> Callable[..., Any]:
        @functools.wraps(clip)
        def watched(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            self.clipped_at = lines.current_line()
            only_measures = math.inf in (*args[:1], kwargs.get("max_norm"))
            if not self.models.calls or only_measures:
                return clip(given, *args, **kwargs)
            self.before_clipping(given)
            norm = clip(given, *args, **kwargs)
            self.after_clipping(
                kwargs.get("total_norm", args[1:2] and args[1]) if is_given_the_norm else norm
            )
            return norm

        return watched

    def _clip_wrapper(self, clip: Callable[[], Any], wrapper: nn.Module, *_: Any) -> Any:
        self.clipped_at = lines.current_line()
        self.before_clipping(list(wrapper.parameters()))
        self.after_clipping(norm := clip())
        return norm

    def _enter_step(self, stepped: Optimizer, args: Any, kwargs: Any) -> Any:
        self._step_depth += 1
        if self._stepping is not None and stepped not in self._stepping.members:
            self._stepping.members.append(stepped)
            self._stepped.add(stepped)
        # PyTorch's checkpoints make an optimizer's state with a step that changes nothing.
        is_for_state = any(frame.f_code.co_name == "_init_optim_state" for frame in lines.frames())
        if self._step_depth > 1 or is_for_state or not self.models.calls:
            return None
        self.discover()
        if weakref.ref(stepped) not in self._order:
            self._order.append(weakref.ref(stepped))
        self._stepped.add(stepped)
        index = self._order.index(weakref.ref(stepped))
        if self.steps[index] + 1 == self.step:
            self.between_steps()
        stepping = Stepping(
            stepped, index, self.steps[index] + 1, *self._made.get(stepped, ("", 0)), [stepped]
        )
        self._stepping = stepping
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self.before_step(stepping)

        def closure_first() -> Any:
            loss = closure()
            self.before_step(stepping)
            return loss

        return args[:1], kwargs | {"closure": closure_first}

    def _leave_step(self, stepped: Optimizer, args: Any, kwargs: Any) -> None:
        self._step_depth -= 1
        if not self._step_depth and (stepping := self._stepping) is not None:
            self._stepping = None
            # A container's own groups may have a rate that no scheduler changes.
            members = stepping.members[1:] or stepping.members
            rates = [as_float(group.get("lr")) for member in members for group in member.param_groups]
            self.send(Stepped(stepping.index, stepping.number, max(rates, default=0.0)))
            self.after_step(stepping)
            self.steps[stepping.index] += 1
