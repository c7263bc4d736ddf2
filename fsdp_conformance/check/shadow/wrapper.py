"""The stand-in for FSDP1: the same tree of wrappers, around parameters that stay the modules' own.

`stand_ins.install` puts each method behind the signature and the defaults of its original.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.algorithms._comm_hooks import default_hooks
from torch.distributed.fsdp._common_utils import TrainingState, _FSDPState

from fsdp_conformance.check.shadow import api, wrapper_state, wrapping
from fsdp_conformance.check.shadow import unit as units
from fsdp_conformance.check.shadow.unit import Weight
from fsdp_conformance.check.shadow.wrapper_unit import PREFIX, FlatParamHandle, WrapperUnit

#: PyTorch's hooks only average, and some do so in a narrower dtype.
_HOOK_DTYPES = {
    default_hooks.allreduce_hook: torch.float32,
    default_hooks.reduce_scatter_hook: torch.float32,
    default_hooks.fp16_compress_hook: torch.float16,
    default_hooks.bf16_compress_hook: torch.bfloat16,
}
#: An FSDP1 wrapper has these itself, so they must not be looked up in the wrapped module.
_REAL_ATTRIBUTES = frozenset({*vars(_FSDPState()), "params", "_exec_order_data", "_inter_node_pg"})
_GATHERED_UNTIL_BACKWARD = (fsdp.ShardingStrategy.SHARD_GRAD_OP, fsdp.ShardingStrategy._HYBRID_SHARD_ZERO2)


class FullyShardedDataParallel(nn.Module, _FSDPState):
    """`_FSDPState` only marks it, since `torch.distributed.checkpoint` asks for that."""

    _ignored: wrapping.Ignored

    def __init__(self, module: nn.Module, **given: Any) -> None:
        super().__init__()
        options = wrapping.Arguments(**given)
        self._ignored = ignored = wrapping.ignored_by(options, [each._ignored for each in _wrappers(module)])
        for each in module.modules():
            if each not in ignored.modules:
                vars(each).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=options.use_orig_params)
        if options.auto_wrap_policy is not None:
            wrapping.wrap_parts(module, options, ignored, FullyShardedDataParallel)
        self._fsdp_wrapped_module = module
        self._unit: WrapperUnit = _make_unit(module, options, ignored)
        self._show(options)
        self._is_in_forward = False
        self._use_full_prec_in_eval = os.getenv("FSDP_USE_FULL_PREC_IN_EVAL") == "1"
        self.register_state_dict_pre_hook(_before_state_dict)
        self._register_state_dict_hook(_after_state_dict)
        self.register_load_state_dict_pre_hook(_before_loading)

    def _show(self, options: wrapping.Arguments) -> None:
        """What libraries read."""
        unit, group = self._unit, wrapping.groups_of(options)[0]
        strategy = options.sharding_strategy or fsdp.ShardingStrategy.FULL_SHARD
        self.sharding_strategy = strategy if unit.is_sharded else fsdp.ShardingStrategy.NO_SHARD
        self.process_group, self.rank, self.world_size = group, group.rank(), group.size()
        self.mixed_precision, self.compute_device = unit.policy, unit.device
        self.cpu_offload = options.cpu_offload or fsdp.CPUOffload()
        self.backward_prefetch, self.forward_prefetch = options.backward_prefetch, options.forward_prefetch
        self.limit_all_gathers, self.training_state = options.limit_all_gathers, TrainingState.IDLE
        self._use_orig_params, self._device_mesh = options.use_orig_params, options.device_mesh
        self._ignored_modules = self._ignored.modules
        self._ignored_params = self._ignored.parameters  # type: ignore[assignment]
        self._handle: Any = FlatParamHandle(unit) if unit.weights else None
        self._is_root: bool | None = None

    @property
    def module(self) -> Any:
        wrapped = self._fsdp_wrapped_module
        return wrapped._checkpoint_wrapped_module if isinstance(wrapped, ActivationWrapper) else wrapped

    @property
    def _has_params(self) -> bool:
        return self._handle is not None

    @property
    def _flat_param(self) -> Any:
        return self._handle and self._handle.flat_param

    def __getattr__(self, name: str) -> Any:
        if name in ("_state_dict_type", "_state_dict_config", "_optim_state_dict_config"):
            return getattr(self._unit.settings, name.removeprefix("_"))
        if name in _REAL_ATTRIBUTES:
            api.refuse_unknown(f"FullyShardedDataParallel.{name}")
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_fsdp_wrapped_module"), name)

    def __getitem__(self, key: Any) -> Any:
        return self._fsdp_wrapped_module[key]  # type: ignore[index]

    def check_is_root(self) -> bool:
        """As in FSDP1, the first wrapper to be used is the root, and that is when buffers are cast."""
        if self._is_root is None:
            for each in _wrappers(self):
                each._is_root = each is self
                each._unit.cast_buffers()
        return bool(self._is_root)

    def _reset_lazy_init(self) -> None:
        self._is_root = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        policy, is_root = self.mixed_precision, self.check_is_root()
        if is_root:
            args, kwargs = units.move((args, kwargs), self._unit.device)
        casts = (is_root and policy.cast_root_forward_inputs) or (self._handle and policy.cast_forward_inputs)
        if casts and not self._evaluates_in_full_precision():
            args, kwargs = units.cast((args, kwargs), policy.param_dtype)
        if self._is_in_forward or torch._C._current_graph_task_id() != -1:
            self._unit.use_working()
            return self._fsdp_wrapped_module(*args, **kwargs)
        with ExitStack() as stack:
            for each in _wrappers(self):
                stack.enter_context(each._working())
            return self._fsdp_wrapped_module(*args, **kwargs)

    def _evaluates_in_full_precision(self) -> bool:
        return self._use_full_prec_in_eval and not self._fsdp_wrapped_module.training

    @contextmanager
    def _working(self) -> Iterator[None]:
        unit = self._unit
        if unit.in_full_precision != self._evaluates_in_full_precision():
            unit.in_full_precision = not unit.in_full_precision
            unit.cast_buffers()
        unit.use_working()
        self._is_in_forward = True
        try:
            yield
        finally:
            self._is_in_forward = False
            unit.use_resting()
            # Where FSDP1 leaves a unit gathered, a loss may still use its weights after the forward.
            keeps_views = not self._use_orig_params and (self._is_root or not unit.is_sharded)
            if torch.is_grad_enabled() and (
                keeps_views or self.sharding_strategy in _GATHERED_UNTIL_BACKWARD
            ):
                for weight in unit.weights:
                    weight.linger()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._unit.use_resting()
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        with self._unit.summoned(writes_back=True, to_cpu=False, with_gradients=False):
            return super().apply(fn)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return self._without_prefix(super().named_parameters(*args, **kwargs))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return self._without_prefix(super().named_buffers(*args, **kwargs))

    def _without_prefix(self, named: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        is_summoned = self.training_state is TrainingState.SUMMON_FULL_PARAMS
        return ((name.replace(PREFIX, "") if is_summoned else name, each) for name, each in named)

    @staticmethod
    def fsdp_modules(module: nn.Module, root_only: bool) -> list[Any]:
        return [each for each in _wrappers(module) if not root_only or each.check_is_root()]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before = {each._unit: each._unit.reduces for each in _wrappers(self)}
        try:
            for unit in before:
                unit.reduces = False
            yield
        finally:
            for unit, reduces in before.items():
                unit.reduces = reduces

    def clip_grad_norm_(self, max_norm: float, norm_type: float) -> Tensor:
        return nn.utils.clip_grad.clip_grad_norm_(self.parameters(), max_norm, norm_type)

    def register_comm_hook(self, state: Any, hook: Any) -> None:
        if hook not in _HOOK_DTYPES or state.process_group is not self.process_group:
            api.refuse("a custom communication hook is given flat shards, which the shadow does not have")
        units.dtypes_in_use.add(_HOOK_DTYPES[hook])
        for each in _wrappers(self):
            each._unit.divisor = state.gradient_predivide_factor * state.gradient_postdivide_factor

    @staticmethod
    @contextmanager
    def summon_full_params(
        module: nn.Module,
        recurse: bool,
        writeback: bool,
        rank0_only: bool,
        offload_to_cpu: bool,
        with_grads: bool,
    ) -> Iterator[None]:
        with ExitStack() as stack:
            for each in _wrappers(module):
                if recurse or each is module:
                    each.check_is_root()
                    to_cpu = offload_to_cpu and not (rank0_only and each.rank)
                    stack.enter_context(
                        each._unit.summoned(writes_back=writeback, to_cpu=to_cpu, with_gradients=with_grads)
                    )
                    stack.callback(setattr, each, "training_state", each.training_state)
                    each.training_state = TrainingState.SUMMON_FULL_PARAMS
            yield

    get_state_dict_type = staticmethod(wrapper_state.get_state_dict_type)
    set_state_dict_type = staticmethod(wrapper_state.set_state_dict_type)
    state_dict_type = staticmethod(wrapper_state.state_dict_type)
    optim_state_dict = staticmethod(wrapper_state.optim_state_dict)
    full_optim_state_dict = staticmethod(wrapper_state.full_optim_state_dict)
    sharded_optim_state_dict = staticmethod(wrapper_state.sharded_optim_state_dict)
    optim_state_dict_to_load = staticmethod(wrapper_state.optim_state_dict_to_load)
    shard_full_optim_state_dict = staticmethod(wrapper_state.shard_full_optim_state_dict)
    scatter_full_optim_state_dict = staticmethod(wrapper_state.scatter_full_optim_state_dict)
    flatten_sharded_optim_state_dict = staticmethod(wrapper_state.flatten_sharded_optim_state_dict)
    rekey_optim_state_dict = staticmethod(wrapper_state.rekey_optim_state_dict)


def _wrappers(module: nn.Module) -> list[FullyShardedDataParallel]:
    """Outermost first."""
    return [each for each in module.modules() if isinstance(each, FullyShardedDataParallel)]


def _make_unit(module: nn.Module, options: wrapping.Arguments, ignored: wrapping.Ignored) -> WrapperUnit:
    def is_taken(each: nn.Module) -> bool:
        return isinstance(each, FullyShardedDataParallel) or each in ignored.modules

    own = [] if is_taken(module) else list(units.own_modules(module, is_taken))
    device = wrapping.device_of(wrapping.tensors_of(own, ignored), options.device_id)
    wrapping.place(own, options, ignored, device)
    policy, groups = options.mixed_precision or fsdp.MixedPrecision(), wrapping.groups_of(options)
    units.dtypes_in_use.update(filter(None, (policy.param_dtype, policy.reduce_dtype)))
    weights = []
    for weight in units.weights_of(own, ignored.parameters, lambda p: Weight(p, groups, policy.param_dtype)):
        # A parameter that two units share stays one parameter, in the unit that was made first.
        if (first := _weight_of(weight.resting)) is not None:
            first.slots += weight.slots
            continue
        weights.append(weight)
        weight.resting._fsdp_flattened = True
        if options.cpu_offload is not None and options.cpu_offload.offload_params:
            wrapping.move_in_place(weight.resting, torch.device("cpu"))
    return WrapperUnit(weights, device, own, options)


def _weight_of(parameter: Tensor) -> Weight | None:
    if not hasattr(parameter, "_fsdp_flattened"):
        return None
    return next((w for unit in units.all_units() for w in unit.weights if w.resting is parameter), None)


def _before_state_dict(wrapper: FullyShardedDataParallel, *_: Any) -> None:
    wrapper.check_is_root()
    wrapper._unit.use_resting()


def _after_state_dict(wrapper: FullyShardedDataParallel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    wrapper._unit.finish_state_dict(wrapper._fsdp_wrapped_module, state, prefix, wrapper.rank)


def _before_loading(wrapper: FullyShardedDataParallel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _before_state_dict(wrapper)
    wrapper._unit.prepare_to_load(wrapper._fsdp_wrapped_module, state, prefix)
