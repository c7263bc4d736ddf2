"""PyTorch's `fully_shard`: parameters become DTensors, and a list of modules becomes one unit."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..composable import check_module, reshards, sharded_class
from ..config import MixedPrecisionPolicy, OffloadPolicy, UnitConfig
from ..initialization import InitFn
from ..topology import default_mesh
from ..tree import make_unit, unit_of
from .meshes import DataParallelMeshDims, Splitter
from .module import FSDPModule, check_sharded
from .optimizer_hooks import watch_optimizers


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
    """Make `module` a unit, and return it. Other arguments are those of `reference_impl.fully_shard`.

    Args:
        module: The modules of a list are gathered together, and their gradients reduced together.
        reshard_after_forward: A number shards over that many neighbours between forward and backward.
        shard_placement_fn: Gives a parameter's `Shard`, a `ShardPlacementResult`, or `None` for rows.
        dp_mesh_dims: Says which dimensions of `mesh` are data-parallel, if it has others too.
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
    )
    ignored = set(ignored_params or ())
    make_unit(members, config, ignored=ignored, init=param_init_fn, sync=sync_module_states, split=split)
    for member in members:
        member.__class__ = sharded_class(FSDPModule, type(member))  # type: ignore[arg-type]
    watch_optimizers()
    return module


fully_shard.state = unit_of  # type: ignore[attr-defined]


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
