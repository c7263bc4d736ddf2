"""`fully_shard`, which makes one unit of a module or of a list of modules."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..core.config import MixedPrecisionPolicy, OffloadPolicy, UnitConfig
from ..core.initialization import InitFn
from ..core.releases import REDUCES_IN_OWN_DTYPE
from ..core.topology import Topology, default_mesh
from ..core.tree import make_unit, unit_of
from .meshes import DataParallelMeshDims, Splitter
from .module import FSDPModule, check_sharded
from .stale_optimizers import refuse_stale_optimizers


def fully_shard(
    module: nn.Module | list[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: DataParallelMeshDims | None = None,
    param_init_fn: InitFn | None = None,
    sync_module_states: bool = False,
) -> Any:
    """Make `module` a unit, and return it. Call it on inner modules first and on the root last.

    Args:
        module: The modules of a list are gathered together, and their gradients reduced together.
        mesh: 1-D to shard; 2-D for HSDP, which replicates along the first dimension. By default all ranks,
            in a process group that is started from the environment if need be.
        reshard_after_forward: See `UnitConfig`. A number shards over that many neighbours between forward
            and backward.
        shard_placement_fn: Gives a parameter's `Shard`, a `ShardPlacementResult`, or `None` for rows.
        ignored_params: Parameters to leave unsharded, where they are, with gradients that are not averaged.
        dp_mesh_dims: Says which dimensions of `mesh` are data-parallel, if it has others too.
        param_init_fn: Fills each module that has tensors on the meta device, once they have been
            allocated. Without it they stay there until `to_empty`.
        sync_module_states: Take parameters and buffers from the first rank of the mesh.
    """
    members = _outermost(module) if isinstance(module, list) else [module]
    for member in members:
        check_module(member)
    mesh = default_mesh() if mesh is None else mesh
    if dp_mesh_dims is None and mesh.ndim == 2 and mesh.mesh_dim_names is None:
        raise AssertionError("Please init the 2D mesh for HSDP with mesh_dim_names specified")
    split = Splitter(mesh, dp_mesh_dims, shard_placement_fn)
    config = UnitConfig(
        split.topology,
        mp_policy or MixedPrecisionPolicy(),
        offload_policy or OffloadPolicy(),
        reshards(reshard_after_forward, split.topology),
        reshard_to=None if isinstance(reshard_after_forward, bool) else reshard_after_forward,
        reduces_in_own_dtype=REDUCES_IN_OWN_DTYPE,
    )
    ignored = set(ignored_params or ())
    make_unit(members, config, ignored=ignored, init=param_init_fn, sync=sync_module_states, split=split)
    for member in members:
        member.__class__ = sharded_class(FSDPModule, type(member))  # type: ignore[arg-type]
    refuse_stale_optimizers()
    return module


# As in PyTorch: the state that `fully_shard` attached to a module, or `None`.
fully_shard.state = unit_of  # type: ignore[attr-defined]


@cache
def sharded_class(mixin: type, cls: type) -> Any:
    """Python swaps an object's class only for one with the same layout, which the first base decides."""

    class MixinFirst(type(cls)):  # type: ignore[misc]
        def mro(self) -> list[type]:
            added = [base for base in mixin.__mro__ if base not in cls.__mro__]
            return [self, *added, *cls.__mro__]  # type: ignore[list-item]

    return MixinFirst(f"FSDP{cls.__name__}", (cls, mixin), {"_unsharded_class": cls})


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


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Without repeats, and without those that are inside another."""
    if not modules:
        raise ValueError("fully_shard expects at least one module, but got an empty list")
    inner = {
        sub for m in modules if isinstance(m, nn.Module) for child in m.children() for sub in child.modules()
    }
    return [module for module in dict.fromkeys(modules) if module not in inner]


def share_comm_ctx(modules: list[FSDPModule]) -> None:
    """Make these roots use one set of streams, and so one pool of communication buffers."""
    schedules = [module._fsdp_forward_pass.schedule for module in check_sharded(modules)]
    for schedule in schedules:
        schedule.streams = schedules[0].streams
