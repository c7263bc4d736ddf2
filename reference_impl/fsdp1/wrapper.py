"""`FullyShardedDataParallel`, which is a module around the module."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..core.config import BackwardPrefetch
from ..core.containers import find_tensors
from ..core.forward import cast_floats, run_forward
from ..core.initialization import InitFn, reset_parameters
from ..core.layout import Layout
from ..core.shard import Split
from ..core.topology import Topology
from ..core.tree import make_unit, units_in
from .arguments import Groups, choose_device, choose_groups, choose_ignored, unit_config
from .optimizer_hooks import watch_optimizers
from .optimizer_states import OptimizerStates
from .options import CPUOffload, MixedPrecision, ShardingStrategy
from .state_types import TypedState
from .summon import summon
from .wrapping import CustomPolicy, Policy, wrap_children


class FullyShardedDataParallel(TypedState, OptimizerStates):
    """Makes `module` a unit, and with `auto_wrap_policy` some of its submodules, with the same settings.

    The wrapper adds nothing to the names of parameters, buffers and state. Parameters always keep their
    identity, as with `use_orig_params=True`. The engine never has more than one gather ahead, so
    `limit_all_gathers` is always met.
    """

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
        super().__init__()
        self.sharding_strategy = sharding_strategy or ShardingStrategy.FULL_SHARD
        self.cpu_offload = cpu_offload or CPUOffload()
        self.mixed_precision = mixed_precision or MixedPrecision()
        self.backward_prefetch, self.forward_prefetch = backward_prefetch, forward_prefetch
        self.limit_all_gathers = limit_all_gathers
        self.compute_device = choose_device(module, device_id)
        ignored = self._ignore(module, *choose_ignored(ignored_modules, ignored_states))
        groups = choose_groups(process_group, device_mesh, self.sharding_strategy)
        self.process_group = groups[0] if isinstance(groups, tuple) else groups
        self.rank, self.world_size = self.process_group.rank(), self.process_group.size()
        if auto_wrap_policy is not None:
            _check_policy(auto_wrap_policy, module)
            inherited = {
                "process_group": groups if device_mesh is None else None,
                "device_mesh": device_mesh,
                "param_init_fn": param_init_fn,
                "sync_module_states": sync_module_states,
            }
            exempt = tuple(mixed_precision._module_classes_to_ignore) if mixed_precision else ()
            self._wrap_children(module, auto_wrap_policy, exempt, inherited)
        self.module = module
        self.training = module.training
        config = unit_config(
            groups, self.compute_device, self.sharding_strategy, self.mixed_precision, self.cpu_offload
        )
        config.backward_prefetch, config.forward_prefetch = backward_prefetch, forward_prefetch
        init, split = param_init_fn or reset_parameters, partial(_plain_rows, config.topology, device_mesh)
        make_unit([self], config, ignored=ignored, init=init, sync=sync_module_states, split=split)
        watch_optimizers()

    def _ignore(
        self, module: nn.Module, modules: list[nn.Module], params: frozenset[torch.Tensor]
    ) -> frozenset[torch.Tensor]:
        """Add what the wrappers inside `module` ignore, and return all the ignored tensors."""
        self._ignored_modules: set[nn.Module] = _ignored_within(module, modules)
        inner = (wrapper._ignored_singly for wrapper in self.fsdp_modules(module))
        self._ignored_singly: frozenset[Any] = params.union(*inner)
        owned = {t for owner in self._ignored_modules for t in (*owner.parameters(), *owner.buffers())}
        self._ignored_params = self._ignored_singly | owned
        return self._ignored_params

    def _wrap_children(
        self, root: nn.Module, policy: Policy, exempt: tuple[type, ...], inherited: dict[str, Any]
    ) -> None:
        """Modules of the `exempt` classes become units that compute in float32, whatever `policy` says."""
        wrapper: Callable[..., nn.Module] = partial(
            type(self),
            sharding_strategy=self.sharding_strategy,
            cpu_offload=self.cpu_offload,
            mixed_precision=self.mixed_precision,
            backward_prefetch=self.backward_prefetch,
            forward_prefetch=self.forward_prefetch,
            ignored_modules=None if self._ignored_singly else self._ignored_modules,
            ignored_states=self._ignored_singly or None,
            device_id=self.compute_device,
            **inherited,
        )

        def wrap_one(child: nn.Module) -> nn.Module:
            overrides = policy.overrides(child) if isinstance(policy, CustomPolicy) else {}
            if isinstance(child, exempt):
                _compute_in_float32(child)
                overrides = {**overrides, "mixed_precision": None}
            return wrapper(child, **overrides)

        def picks(module: nn.Module, **question: Any) -> bool:
            within = module.modules() if question["recurse"] else [module]
            return any(isinstance(each, exempt) for each in within) or policy(module=module, **question)

        wrap_children(root, picks, wrap_one, self._ignored_modules, self._ignored_params)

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

    @property
    def _fsdp_wrapped_module(self) -> nn.Module:
        return self.module

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tells `torch.distributed.checkpoint` that this child adds nothing to names."""
        return {"": "module"}

    def check_is_root(self) -> bool:
        return self._fsdp_forward_pass.schedule.units[0] is self._fsdp_unit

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

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        """`fn`, typically an initialiser, sees the full parameters of one branch of units at a time."""
        with self.summon_full_params(self, recurse=False):
            return super().apply(fn)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within this context, backward adds to each rank's own full gradients and sends none of them."""
        if not self.check_is_root():
            raise RuntimeError("`no_sync()` on inner FSDP instances is not supported. Call it on the root.")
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


def _plain_rows(topology: Topology, mesh: DeviceMesh | None, param: nn.Parameter) -> Split:
    return Split(Layout(param, topology, 0 if param.dim() else None), mesh=mesh)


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


def _compute_in_float32(module: nn.Module) -> None:
    """Its output returns to the dtype of its input, for the sake of the modules that follow."""
    outside: list[torch.dtype] = []

    def before(_: nn.Module, args: Any) -> Any:
        outside[:] = [tensor.dtype for tensor in find_tensors(args) if tensor.is_floating_point()]
        return cast_floats(args, torch.float32)

    module.register_forward_pre_hook(before)
    module.register_forward_hook(lambda _, __, output: cast_floats(output, outside[0]) if outside else None)
