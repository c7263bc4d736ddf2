"""Mistakes that show in how the script calls PyTorch, and that its shadow would only repeat."""

import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.data import DistributedSampler

from fsdp_conformance.check.invariants import name_some
from fsdp_conformance.check.journal import Discarded
from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.rank.loop import Loop, Stepping, as_float, held_by
from fsdp_conformance.check.rank.models import plain_name
from fsdp_conformance.check.records import Blame, ClippingNorm, Evidence, Finding
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.imports.patching import intercept
from fsdp_conformance.sim.reduction import Reduction

_Slot = tuple["weakref.ref[nn.Module]", str]


class Practices:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._slots: dict[int, _Slot] = {}
        self._ties: list[tuple[tuple[_Slot, _Slot], str]] = []
        #: The optimizers whose gradients have not been seen cleared since their last step, and how many
        #: backwards there had been at that step.
        self._uncleared: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
        self._found: set[tuple[Rule, str]] = set()
        self._numbered: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._scaler: Any = None
        self._scaler_line = ""
        self._backwards_at_step = 0
        self._epochs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        #: Where a sampler that shuffles began the same epoch again.
        self.epoch_repeated_at = ""
        self.emptied_at = ""
        #: How many backwards there had been when unused gradients were last cleared, and where.
        self._discarded = 0, ""
        #: For each module whose last load missed its keys: one that was given, the one it has, and the line.
        self._unloaded: dict[int, tuple[str, str, str]] = {}

    def install(self) -> None:
        self._registrations = nn.modules.module.register_module_parameter_registration_hook(self._register)
        intercept(torch.amp.GradScaler, "__init__", self._make_scaler)
        sharded_scaler = importlib.import_module(
            "torch.distributed.fsdp.sharded_grad_scaler"
        ).ShardedGradScaler
        intercept(sharded_scaler, "__init__", self._make_scaler)
        intercept(DistributedSampler, "__iter__", self._begin_epoch)
        intercept(DistributedSampler, "set_epoch", self._number_epoch)
        for owner in (torch.optim.Optimizer, nn.Module):
            intercept(owner, "zero_grad", self._zero)
        intercept(nn.Module, "to_empty", self._empty)
        intercept(nn.Module, "load_state_dict", self._load)
        intercept(CheckpointFunction, "apply", self._checkpoint)
        intercept(Reduction, "contribution", self._reduce)

    def _find(
        self, rule: Rule, what: str, remedy: str, line: str = "", step: int = 0, blame: Blame = Blame.SCRIPT
    ) -> None:
        loop, line = self._loop, line or lines.current_line()
        if (rule, line) not in self._found:
            self._found.add((rule, line))
            loop.send(Finding(rule, blame, what, remedy, step or loop.step, (loop.rank,), line))

    def before_sharding(self) -> None:
        self._registrations.remove()  # engines register parameters all the time

    def _register(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        slot = (weakref.ref(module), name)
        if sys._getframe(3).f_code.co_name != "_load_from_state_dict":  # otherwise it is untied on purpose
            self._ties = [tie for tie in self._ties if slot not in tie[0]]
        if parameter is not None:
            first = self._slots.get(id(parameter), slot)
            owner = first[0]()
            if first != slot and owner is not None and owner._parameters.get(first[1]) is parameter:
                self._ties.append(((first, slot), lines.current_line()))
            else:
                self._slots[id(parameter)] = slot

    def _zero(self, zero: Callable[[], None], *_: Any) -> None:
        is_unused = self._loop.backwards > self._backwards_at_step and len(self._loop.optimizers()) == 1
        had_gradients = is_unused and self._has_gradients(self._loop.optimizers()[0])
        zero()
        if had_gradients and not self._has_gradients(self._loop.optimizers()[0]):
            self._discarded = self._loop.backwards, lines.current_line()
        self.look_for_cleared_gradients()

    def _has_gradients(self, optimizer: torch.optim.Optimizer) -> bool:
        gradients = (g for each in held_by(optimizer) for g in self._loop.gradients_of([each]).values())
        return any(gradient.any() for gradient in gradients)

    def look_for_cleared_gradients(self) -> None:
        for optimizer in list(self._uncleared):
            if not self._has_gradients(optimizer):
                del self._uncleared[optimizer]
                self._loop.send(Evidence.CLEARED_GRADIENTS)

    def after_step(self, stepping: Stepping) -> None:
        if self._loop.backwards > self._uncleared.get(stepping.optimizer, self._loop.backwards):
            self._find(
                Rule.ZEROING,
                "The last step's gradients were never cleared, so this step adds them to its own.",
                "Call `optimizer.zero_grad()` after each step.",
                step=stepping.number,
            )
        if self._backwards_at_step < self._discarded[0] < self._loop.backwards:
            self._loop.send(Discarded(stepping.number, self._discarded[1]))
        if not self._loop.in_backward:
            self._uncleared[stepping.optimizer] = self._backwards_at_step = self._loop.backwards
        self._optimizers.update(stepping.members)
        if stepping.number == 1:
            self._check_ties()
            self._check_scaler()
            self._check_loads()

    def _load(self, load: "functools.partial[Any]", module: nn.Module, *args: Any) -> Any:
        result, given = load(), args[0] if args else load.keywords["state_dict"]
        missing = {plain_name("", key): key for key in result.missing_keys}
        pairs = [(key, twin) for key in result.unexpected_keys if (twin := _twin(key, missing))]
        self._unloaded.pop(id(module), None)  # a script may try one spelling after another
        if 2 * len(pairs) > len(given):
            self._unloaded[id(module)] = (*pairs[0], lines.current_line())
        return result

    def _check_loads(self) -> None:
        for given, own, line in self._unloaded.values():
            self._find(
                Rule.START,
                f"The loaded weights do not arrive: the state dict has {given} where the model has {own}, "
                "and `strict=False` drops such keys.",
                "Take the wrappers' prefixes out of the keys, or load before wrapping.",
                line,
            )

    def _checkpoint(self, run: Callable[[], Any], *arguments: Any) -> Any:
        if not torch.is_grad_enabled() or any(getattr(each, "requires_grad", False) for each in arguments):
            return run()
        ran: list[nn.Module] = []
        with nn.modules.module.register_module_forward_pre_hook(lambda module, _: ran.append(module)):
            result = run()
        if any(each.requires_grad for module in ran for each in module.parameters(recurse=False)):
            self._find(
                Rule.TRAINED,
                "Trainable layers run under reentrant activation checkpointing with no input that requires a "
                "gradient, so they get none.",
                "Pass `use_reentrant=False`, or call `enable_input_require_grads()`.",
            )
        return result

    def _check_ties(self) -> None:
        paths = {id(module): path for path, module in self._loop.models.named_modules()}
        separate = self._loop.layout.pieces()
        for slots, line in self._ties:
            names = [plain_name(paths.get(id(owner()), "?"), name) for owner, name in slots]
            waived = any(self._loop.job.waivers.cover(Rule.TIES, name) for name in names)
            if any(name in separate for name in names):
                self._loop.send(Evidence.TIE)
            if all(name in separate for name in names) and not waived:
                self._find(
                    Rule.TIES,
                    f"{name_some(names)} were tied when the model was built, and now train separately.",
                    "Keep both in one unit, and tie them again after `to_empty` or an assigning load.",
                    line,
                )

    def _is_flat_shard(self, parameter: Tensor) -> bool:
        is_part = any(piece.is_part for piece in self._loop.layout.pieces_of(parameter))
        return is_part and not isinstance(parameter, DTensor)

    def _make_scaler(self, make: Callable[[], None], scaler: Any, *_: Any) -> None:
        make()
        if scaler.is_enabled():
            self._scaler, self._scaler_line = scaler, lines.current_line()

    def _check_scaler(self) -> None:
        is_plain = self._scaler is not None and type(self._scaler).unscale_ is torch.amp.GradScaler.unscale_
        if self._scaler is not None:
            self._loop.send(Evidence.SCALER)
        if is_plain and any(map(self._is_flat_shard, self._loop.layout.parameters())):
            self._find(
                Rule.SCALING,
                "A plain `GradScaler` sees only this rank's shards, so after an overflow some ranks step and "
                "others do not.",
                "With `FullyShardedDataParallel`, use `ShardedGradScaler`.",
                self._scaler_line,
            )

    def before_clipping(self, parameters: list[Tensor]) -> None:
        if not parameters:
            self._find(
                Rule.CLIPPING,
                "The clipping call gets no parameters, so it does nothing.",
                "`model.parameters()` can be iterated only once. Make a list of it, or call it again.",
            )
        elif (
            self._loop.steps
            and self._loop.backwards == self._backwards_at_step
            and len(self._optimizers) == 1
        ):
            if parameters[0] in {parameter for each in self._optimizers for parameter in held_by(each)}:
                self._find(Rule.CLIPPING, "Gradients are clipped after their step.", "Clip before the step.")
        elif self._scaler and self._scaler._scale is not None and not self._scaler._per_optimizer_states:
            self._find(
                Rule.SCALING,
                "Gradients are clipped while they are still multiplied by the loss scale.",
                "Call `scaler.unscale_(optimizer)` before clipping.",
            )

    def after_clipping(self, norm: object) -> None:
        """A DTensor's norm is that of all shards, and clipping by value has none."""
        loop = self._loop
        if isinstance(norm, DTensor) or not isinstance(norm, Tensor):
            loop.send(Evidence.GLOBAL_CLIPPING)
        elif norm.numel() == 1:
            loop.send(ClippingNorm(loop.step, loop.clipped_at, loop.models.calls[-1].group, as_float(norm)))

    def _reduce(self, contribute: Callable[[], Tensor], reduction: Reduction, tensor: Tensor) -> Tensor:
        """The shadow would show the wrong gradients, but not their cause or its remedy."""
        if reduction.misreads_factor(tensor.dtype):
            self._find(
                Rule.GRADIENTS,
                f"On GPUs, torch {torch.__version__} gives NCCL a wrong factor for a PREMUL_SUM in bfloat16, "
                "which FSDP2 uses for a gradient divide factor. For a power of two, the result is zero.",
                "Use torch 2.14, reduce in float32, or call `set_force_sum_reduction_for_comms(True)`.",
                blame=Blame.ENGINE,
            )
        return contribute()

    def _empty(self, empty: Callable[[], nn.Module], *_: Any) -> nn.Module:
        self.emptied_at = lines.current_line()
        return empty()

    def _begin_epoch(self, begin: Callable[[], Iterator[int]], sampler: Any) -> Iterator[int]:
        if sampler.shuffle and self._epochs.get(sampler) == sampler.epoch:
            self.epoch_repeated_at = lines.current_line()
        if sampler in self._epochs:
            self._loop.send(Evidence.LATER_EPOCH)
        elif sampler.shuffle and sampler not in self._numbered:
            self._loop.send(Evidence.UNNUMBERED_EPOCH)
        self._epochs[sampler] = sampler.epoch
        return begin()

    def _number_epoch(self, number: Callable[[], None], sampler: Any, *_: Any) -> None:
        self._numbered.add(sampler)
        number()


def _twin(key: str, missing: dict[str, str]) -> str:
    """The missing key that differs from this one only by a prefix."""
    bare = plain_name("", key)
    alike = (
        own for name, own in missing.items() if f".{name}".endswith(f".{bare}") or bare.endswith(f".{name}")
    )
    return next(alike, "")
