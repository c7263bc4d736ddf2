"""PyTorch's `FullyShardedDataParallel`: the top-level wrapper, with all of PyTorch's options."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..config import UnitConfig
from ..containers import find_tensors
from ..forward import cast_floats
from ..initialization import InitFn
from ..layout import Layout
from ..shard import Split
from ..tree import units_in
from ..wrapper_options import HYBRID, Groups
from ..wrapping import Policy
from .api import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
from .optimizer_hooks import watch_optimizers
from .optimizer_states import OptimizerStates
from .state_types import TypedState
from .views import viewed
from .wrap import CustomPolicy

_node_groups: WeakKeyDictionary[dist.ProcessGroup, dict[int, Groups]] = WeakKeyDictionary()


class FullyShardedDataParallel(TypedState, OptimizerStates):
    """Parameters always keep their identity, as with `use_orig_params=True`.

    The engine never has more than one gather ahead, so `limit_all_gathers` is always met.
    """

    mixed_precision: Any
    _ignored_singly: frozenset[torch.Tensor]

    def __init__(
        self,
        module: nn.Module,
        process_group: Groups | None = None,
        sharding_strategy: ShardingStrategy | None = None,
        cpu_offload: CPUOffload | None = None,
        auto_wrap_policy: Policy | None = None,
        backward_prefetch: BackwardPrefetch | None = BackwardPrefetch.BACKWARD_PRE,
        mixed_precision: MixedPrecision | None = None,
        ignored_modules: Iterable[nn.Module] | None = None,
        param_init_fn: InitFn | None = None,
        device_id: int | str | torch.device | None = None,
        sync_module_states: bool = False,
        forward_prefetch: bool = False,
        limit_all_gathers: bool = True,
        use_orig_params: bool = False,
        ignored_states: Iterable[nn.Parameter] | Iterable[nn.Module] | None = None,
        device_mesh: DeviceMesh | None = None,
    ) -> None:
        ignored_modules, ignored_params = _ignored(ignored_modules, ignored_states)
        inner = [
            other._ignored_singly for other in module.modules() if isinstance(other, FullyShardedDataParallel)
        ]
        self._ignored_params = self._ignored_singly = ignored_params.union(*inner)
        self._has_precision = mixed_precision is not None
        self._device_mesh = device_mesh
        self.backward_prefetch, self.forward_prefetch = backward_prefetch, forward_prefetch
        self.limit_all_gathers = limit_all_gathers
        if sharding_strategy in HYBRID and process_group is None and device_mesh is None:
            process_group = _within_and_across_nodes()
        precision: Any = mixed_precision or MixedPrecision()
        super().__init__(
            module,
            process_group,
            sharding_strategy,
            cpu_offload,
            auto_wrap_policy,
            mixed_precision=precision,
            ignored_modules=ignored_modules,
            param_init_fn=param_init_fn,
            device_id=device_id,
            sync_module_states=sync_module_states,
            device_mesh=device_mesh,
        )
        self.rank, self.world_size = self.process_group.rank(), self.process_group.size()
        config = self._fsdp_unit.config
        config.backward_prefetch, config.forward_prefetch = backward_prefetch, forward_prefetch
        config.keeps_low_precision_grads = precision.keep_low_precision_grads
        viewed.update(self._fsdp_unit.shards)
        watch_optimizers()

    def _split(self, config: UnitConfig, param: nn.Parameter) -> Split:
        layout = Layout(param, config.topology, 0 if param.dim() else None)
        return Split(layout, mesh=self._device_mesh)

    def _wrap_children(self, module: nn.Module, policy: Policy, wrapper: Callable[..., nn.Module]) -> None:
        exempt = tuple(self.mixed_precision._module_classes_to_ignore) if self._has_precision else ()
        wrapper = partial(
            wrapper, backward_prefetch=self.backward_prefetch, forward_prefetch=self.forward_prefetch
        )
        if self._device_mesh is not None:
            wrapper = partial(wrapper, process_group=None, device_mesh=self._device_mesh)
        if self._ignored_singly:
            wrapper = partial(wrapper, ignored_modules=None, ignored_states=self._ignored_singly)

        def wrap_one(child: nn.Module) -> nn.Module:
            overrides = policy.overrides(child) if isinstance(policy, CustomPolicy) else {}
            if isinstance(child, exempt):
                _compute_in_float32(child)
                overrides = {**overrides, "mixed_precision": None}
            return wrapper(child, **overrides)

        def picks(module: nn.Module, **question: Any) -> bool:
            within = module.modules() if question["recurse"] else [module]
            return any(isinstance(each, exempt) for each in within) or policy(module=module, **question)

        super()._wrap_children(module, picks, wrap_one)

    @property
    def _fsdp_wrapped_module(self) -> nn.Module:
        return self.module

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tells `torch.distributed.checkpoint` that this child adds nothing to names."""
        return {"": "module"}

    def check_is_root(self) -> bool:
        return self._fsdp_forward_pass.schedule.units[0] is self._fsdp_unit

    def no_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        if not self.check_is_root():
            raise RuntimeError("`no_sync()` on inner FSDP instances is not supported. Call it on the root.")
        return super().no_sync()

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        if not self.check_is_root():
            raise RuntimeError("`clip_grad_norm_()` should only be called on the root FSDP instance")
        return super().clip_grad_norm_(max_norm, norm_type, error_if_nonfinite)

    def register_comm_hook(self, state: object, hook: Callable[..., None]) -> None:
        """`hook(state, gradients, shard)` averages in the engine's place; under `NO_SHARD`, in place."""
        if not self.check_is_root():
            raise AssertionError("register_comm_hook() should only be called on a root instance.")
        if not callable(hook):
            raise ValueError(f"The communication hook must be callable but got {hook}")
        configs = [unit.config for unit in units_in(self)]
        if any(config.reduce_hook for config in configs):
            raise AssertionError("A communication hook is already registered")
        if any(len(config.topology.groups) > 1 for config in configs):
            raise AssertionError("Communication hook is not supported for hybrid strategies")

        def scatter(grid: torch.Tensor, mean: torch.Tensor) -> None:
            hook(state, grid.view(-1), mean)

        def in_place(grid: torch.Tensor, mean: torch.Tensor) -> None:
            hook(state, grid[0])
            mean.copy_(grid[0])

        for config in configs:
            config.reduce_hook = in_place if config.topology.shard_group is None else scatter
            config.zeros_for_unused = True  # The hook is to see gradients and nothing else.


def _ignored(
    modules: Iterable[nn.Module] | None, states: Iterable[Any] | None
) -> tuple[list[nn.Module], frozenset[torch.Tensor]]:
    if modules is not None and states is not None:
        raise ValueError("Cannot pass both ignored_modules and ignored_states at the same time. Pass one.")
    items = list(states or ())
    if all(isinstance(item, nn.Module) for item in items):
        return [*(modules or ()), *items], frozenset()
    if not all(isinstance(item, nn.Parameter) for item in items):
        kinds = sorted({type(item) for item in items}, key=repr)
        raise ValueError(
            f"ignored_states expects all nn.Parameter or all nn.Module list elements but got types {kinds}"
        )
    return [], frozenset(items)


def _within_and_across_nodes() -> Groups:
    """Shard over the devices of one node, and replicate over the nodes."""
    world: Any = dist.group.WORLD
    devices = torch.get_device_module().device_count() if torch.accelerator.is_available() else world.size()
    size, groups = min(devices, world.size()), _node_groups.setdefault(world, {})
    if size not in groups:
        across = [list(range(first, world.size(), size)) for first in range(size)]
        groups[size] = dist.new_subgroups(size)[0], dist.new_subgroups_by_enumeration(across)[0]
    return groups[size]


def _compute_in_float32(module: nn.Module) -> None:
    """Its output returns to the dtype of its input, for the sake of the modules that follow."""
    outside: list[torch.dtype] = []

    def before(_: nn.Module, args: Any) -> Any:
        outside[:] = [tensor.dtype for tensor in find_tensors(args) if tensor.is_floating_point()]
        return cast_floats(args, torch.float32)

    module.register_forward_pre_hook(before)
    module.register_forward_hook(lambda _, __, output: cast_floats(output, outside[0]) if outside else None)
