"""The wrapper face: `FullyShardedDataParallel` is a module around the module."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .config import BackwardPrefetch, UnitConfig
from .forward import run_forward
from .initialization import InitFn, reset_parameters
from .layout import Layout
from .module import WholeStateModule
from .shard import Split
from .summon import summon
from .tree import make_unit, units_in
from .wrapper_options import (
    CPUOffload,
    Groups,
    MixedPrecision,
    ShardingStrategy,
    choose_device,
    choose_groups,
    unit_config,
)
from .wrapping import Policy, wrap_children


class FullyShardedDataParallel(WholeStateModule):
    """Makes `module` a unit, and with `auto_wrap_policy` some of its submodules, with the same settings.

    The wrapper adds nothing to the names of parameters, buffers and state. Parameters always keep
    their own identity, so `use_orig_params` changes nothing. Nor do the three options on prefetching.
    """

    module: nn.Module
    _ignored_params: frozenset[torch.Tensor] = frozenset()

    def __init__(
        self,
        module: nn.Module,
        process_group: Groups | None = None,
        sharding_strategy: ShardingStrategy | None = None,
        cpu_offload: CPUOffload | None = None,
        auto_wrap_policy: Policy | None = None,
        *,
        backward_prefetch: BackwardPrefetch | None = BackwardPrefetch.BACKWARD_PRE,
        forward_prefetch: bool = False,
        limit_all_gathers: bool = True,
        mixed_precision: MixedPrecision | None = None,
        ignored_modules: Iterable[nn.Module] | None = None,
        param_init_fn: InitFn | None = None,
        device_id: int | str | torch.device | None = None,
        sync_module_states: bool = False,
        use_orig_params: bool = False,
        device_mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__()
        self.sharding_strategy = sharding_strategy or ShardingStrategy.FULL_SHARD
        self.cpu_offload = cpu_offload or CPUOffload()
        self.mixed_precision = mixed_precision or MixedPrecision()
        self.compute_device = choose_device(module, device_id)
        groups = choose_groups(process_group, device_mesh, self.sharding_strategy)
        self.process_group = groups[0] if isinstance(groups, tuple) else groups
        self._ignored_modules = _ignored_within(module, ignored_modules or ())
        ignored = {t for owner in self._ignored_modules for t in (*owner.parameters(), *owner.buffers())}
        self._ignored_params = self._ignored_params | ignored
        if auto_wrap_policy is not None:
            _check_policy(auto_wrap_policy, module)
            wrapper = partial(
                type(self),
                process_group=groups,
                sharding_strategy=self.sharding_strategy,
                cpu_offload=self.cpu_offload,
                mixed_precision=self.mixed_precision,
                ignored_modules=self._ignored_modules,
                param_init_fn=param_init_fn,
                device_id=self.compute_device,
                sync_module_states=sync_module_states,
            )
            self._wrap_children(module, auto_wrap_policy, wrapper)
        self.module = module
        self.training = module.training
        config = unit_config(
            groups, self.compute_device, self.sharding_strategy, self.mixed_precision, self.cpu_offload
        )
        init, split = param_init_fn or reset_parameters, partial(self._split, config)
        make_unit(
            [self], config, ignored=self._ignored_params, init=init, sync=sync_module_states, split=split
        )

    def _split(self, config: UnitConfig, param: nn.Parameter) -> Split:
        return Split(Layout(param, config.topology))

    def _wrap_children(self, module: nn.Module, policy: Policy, wrapper: Callable[..., nn.Module]) -> None:
        wrap_children(module, policy, wrapper, self._ignored_modules, self._ignored_params)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return run_forward(self, self.module, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            return getattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[Any]:
        """The wrapper and its module go by the same name."""
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            yield from self.module.named_modules(memo, prefix, remove_duplicate)

    def _add_own_state(self, state: dict[str, Any], prefix: str) -> None:
        self.module.state_dict(destination=state, prefix=prefix, keep_vars=True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._cut_to_shards(state_dict, prefix)
        inside = {name: state_dict.pop(name) for name in list(state_dict) if name.startswith(prefix)}
        state_dict.update({f"{prefix}module.{name.removeprefix(prefix)}": v for name, v in inside.items()})

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        """`fn`, typically an initialiser, sees the full parameters of one branch of units at a time."""
        with self.summon_full_params(self, recurse=False):
            return super().apply(fn)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within this context, backward adds to each rank's own full gradients and sends none of them."""
        before = {unit: unit.syncs_gradients for unit in units_in(self)}
        for unit in before:
            unit.syncs_gradients = False
        try:
            yield
        finally:
            for unit, syncs_gradients in before.items():
                unit.syncs_gradients = syncs_gradients

    @staticmethod
    def fsdp_modules(module: nn.Module, root_only: bool = False) -> list["FullyShardedDataParallel"]:
        """The wrappers in `module`, outermost first; with `root_only`, those that are inside no other."""
        wrappers = [inner for inner in module.modules() if isinstance(inner, FullyShardedDataParallel)]
        if not root_only:
            return wrappers
        nested = {inner for wrapper in wrappers for inner in wrapper.module.modules()}
        return [wrapper for wrapper in wrappers if wrapper not in nested]

    @staticmethod
    def summon_full_params(
        module: nn.Module,
        recurse: bool = True,
        writeback: bool = True,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> AbstractContextManager[None]:
        """A context in which the modules hold their full parameters. Collective.

        Args:
            recurse: Also summon the units inside the outermost ones.
            writeback: Keep changes: each rank keeps those that it made to its own rows.
            rank0_only: Leave the other ranks with their shards.
            with_grads: Give the full parameters their full gradients.
        """
        wrappers = FullyShardedDataParallel.fsdp_modules(module, root_only=not recurse)
        return summon(
            {wrapper._fsdp_unit: wrapper._fsdp_forward_pass for wrapper in wrappers},
            writeback=writeback,
            rank0_only=rank0_only,
            offload_to_cpu=offload_to_cpu,
            with_grads=with_grads,
        )


def _ignored_within(module: nn.Module, ignored: Iterable[nn.Module]) -> set[nn.Module]:
    """The given modules, everything inside them, and what the wrappers inside `module` ignore."""
    found: set[nn.Module] = set()
    for outer in ignored:
        if not isinstance(outer, nn.Module):
            raise ValueError(f"ignored_modules expects nn.Module list elements but got {type(outer)}")
        if isinstance(outer, FullyShardedDataParallel):
            raise ValueError("`ignored_modules` should not include FSDP modules")
        found.update(outer.modules())
    for wrapper in FullyShardedDataParallel.fsdp_modules(module):
        found.update(wrapper._ignored_modules)
    return found


def _check_policy(policy: object, module: nn.Module) -> None:
    if not callable(policy):
        raise ValueError(f"auto_wrap_policy must be callable, but got {policy!r}")
    for name, inner in module.named_modules():
        if isinstance(inner, FullyShardedDataParallel):
            raise ValueError(
                f"FSDP auto wrapping requires modules to not already have FSDP applied, but {name!r} has. "
                "Wrap either by policy or by hand."
            )
