"""The composable face: `fully_shard` changes a module in place."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NoReturn

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .config import MixedPrecisionPolicy, OffloadPolicy, UnitConfig
from .forward import run_forward
from .hints import TuningHints
from .initialization import InitFn
from .module import ShardedModule, WholeStateModule
from .topology import Topology, default_mesh
from .tree import make_unit, unit_of, units_in
from .unit import CARRIED, Unit

_USER = "unshard()"


class ComposableModule(ShardedModule):
    """The class that `fully_shard` mixes into a module's own."""

    _unsharded_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A container builds its slices by calling its own class, and a slice is not a unit.
        return cls._unsharded_class(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise AssertionError("FSDP does not support deepcopy. Copy the state dict into a new module instead.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The user's forward hooks run inside, so they see the full parameters."""
        return run_forward(self, super().__call__, args, kwargs)

    def reshard(self) -> None:
        """Free this unit's full parameters, unless it is running."""
        self._fsdp_unit.release(_USER)
        self._fsdp_unit.release(CARRIED)
        self._fsdp_unit.release_keepers()

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """With `False`, backward adds to each rank's own full gradients and sends none of them."""
        for unit in self._units(recurse):
            unit.syncs_gradients = unit.syncs_replicas = requires_gradient_sync

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        for unit in self._units(recurse):
            unit.config.reshard_after_forward = reshards(reshard_after_forward, unit.config.topology)
            unit.config.reshard_to = None

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide this unit's summed gradients by `factor`, in place of the number of ranks."""
        self._fsdp_unit.config.gradient_divisor = factor

    def _units(self, recurse: bool) -> list[Unit]:
        return units_in(self) if recurse else [self._fsdp_unit]


class FSDPModule(ComposableModule, WholeStateModule, TuningHints):
    def unshard(self) -> None:
        """Gather this unit's parameters, until `reshard()` or the next forward. Collective."""
        schedule = self._fsdp_forward_pass.schedule
        schedule.acquire(self._fsdp_unit, _USER)
        schedule.finish_gathers()


@cache
def sharded_class(mixin: type, cls: type) -> Any:
    return type(f"FSDP{cls.__name__}", (mixin, cls), {"_unsharded_class": cls})


def reshards(value: object, topology: Topology) -> bool | None:
    """Whether to reshard at all. A number is the size of the group to reshard over."""
    if value is None or isinstance(value, bool):
        return value
    if not isinstance(value, int) or value < 1 or topology.shard_size % value:
        raise ValueError(
            f"reshard_after_forward must be a bool, None or a factor of {topology.shard_size}, not {value!r}"
        )
    return value > 1


def check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise ValueError(
            f"fully_shard expects an nn.Module or a list of them, but got {type(module).__name__}"
        )
    if unit_of(module) is not None:
        raise AssertionError(f"fully_shard can only be applied to a module once, but got {module} again")
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)) and type(module).forward is nn.Module.forward:
        raise ValueError(f"fully_shard does not support containers that do not implement forward: {module}")


def fully_shard(
    module: nn.Module | list[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], object] | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    ignored_params: Iterable[nn.Parameter] | None = None,
    param_init_fn: InitFn | None = None,
    sync_module_states: bool = False,
) -> Any:
    """Make `module` a unit, and return it. Call it on inner modules first and on the root last.

    Args:
        module: Each module of a list becomes a unit of its own.
        mesh: 1-D to shard; 2-D to replicate along the first dimension and shard along the second.
            By default all ranks, in a process group that is started from the environment if need be.
        reshard_after_forward: See `UnitConfig`. A group size reshards over all ranks.
        shard_placement_fn: Has no effect: shards are always rows.
        ignored_params: Parameters to leave whole, where they are, with gradients that are not averaged.
        param_init_fn: Fills each module that has tensors on the meta device, once they have been
            allocated. Without it they stay there until `to_empty`.
        sync_module_states: Take parameters and buffers from the first rank of the mesh.
    """
    modules = module if isinstance(module, list) else [module]
    for each in modules:
        check_module(each)
    topology = Topology.of_mesh(default_mesh() if mesh is None else mesh)
    reshard, ignored = reshards(reshard_after_forward, topology), set(ignored_params or ())
    for each in modules:
        config = UnitConfig(
            topology, mp_policy or MixedPrecisionPolicy(), offload_policy or OffloadPolicy(), reshard
        )
        make_unit([each], config, ignored=ignored, init=param_init_fn, sync=sync_module_states)
        each.__class__ = sharded_class(FSDPModule, type(each))  # type: ignore[arg-type]
    return module


# As in PyTorch: the state that `fully_shard` attached to a module, or `None`.
fully_shard.state = unit_of  # type: ignore[attr-defined]
