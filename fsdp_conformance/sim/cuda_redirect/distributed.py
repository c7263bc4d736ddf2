"""Groups that are asked of NCCL are made with the device's backend, and say that they are NCCL's."""

import functools
import importlib
import inspect
import weakref
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from fsdp_conformance.sim.cuda_redirect.translation import (
    answering,
    do_nothing,
    is_told_the_truth,
    replace,
    translate_arguments_of,
)
from fsdp_conformance.sim.names import BACKEND, DEVICE_TYPE
from fsdp_conformance.spec.releases import Change

_NCCL_TIMEOUT = timedelta(minutes=10)
_IS_OLD_SPLIT = not Change.SPLIT_GROUP_KEEPS_ORDER.is_in(torch.__version__)
#: Other builds of the NCCL backend that this release has, and the names of their classes.
_VARIANTS = {
    name: kind
    for name, kind in (("nccl2", "ProcessGroupNCCL2"), ("nccl-lazy", "ProcessGroupNCCLLazy"))
    if hasattr(dist, kind)
}


class _Config(SimpleNamespace):
    """NCCL's tuning, which changes no result."""

    def __init__(self) -> None:
        unset = -(2**31)
        names = ("blocking", "cga_cluster_size", "min_ctas", "max_ctas", "split_share", "cta_policy")
        super().__init__(**dict.fromkeys(names, unset), net_name=None)


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """The backend of a group on the device."""

    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    NCCLConfig = _Config

    class Options(dist.ProcessGroupGloo._Options):  # type: ignore[name-defined]
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__()
            self.is_high_priority_stream = is_high_priority_stream
            self.config = _Config()

    def name(self) -> str:
        return "nccl"

    _get_backend_name = name


#: Native code keeps only the base class of a backend alive.
_backends: weakref.WeakKeyDictionary[dist.ProcessGroup, ProcessGroupNCCL] = weakref.WeakKeyDictionary()


def redirect() -> None:
    _redirect_creation()
    _redirect_queries()
    # With a bound device PyTorch makes later groups by splitting the first, which only NCCL can do.
    replace(c10d, _get_split_source=do_nothing)
    for home in (dist, c10d, device_mesh):
        replace(home, split_group=split_group)
    replace(dist, ProcessGroupNCCL=ProcessGroupNCCL, **dict.fromkeys(_VARIANTS.values(), ProcessGroupNCCL))
    if not hasattr(c10d, "ProcessGroupNCCL"):
        replace(c10d, ProcessGroupNCCL=ProcessGroupNCCL, default_pg_nccl_timeout=_NCCL_TIMEOUT)
    translate_arguments_of(dist, "init_device_mesh")
    translate_arguments_of(device_mesh, "init_device_mesh")
    translate_arguments_of(device_mesh.DeviceMesh, "__init__")
    fsdp = importlib.import_module("torch.distributed.fsdp")
    translate_arguments_of(fsdp.FullyShardedDataParallel, "__init__")


def _for_device(backend: str) -> str:
    """Takes one name, or pairs such as "cpu:gloo,cuda:nccl"."""
    names = {"cuda": DEVICE_TYPE, "nccl": BACKEND} | dict.fromkeys(_VARIANTS, BACKEND)
    pairs = (pair.split(":") for pair in backend.lower().split(","))
    return ",".join(":".join(names.get(word, word) for word in pair) for pair in pairs)


def _for_cuda(backend: str) -> str:
    pairs = backend.replace(BACKEND, "nccl").replace(f"{DEVICE_TYPE}:", "cuda:").split(",")
    return ",".join(dict.fromkeys(pairs))


def _redirect_creation() -> None:
    """Every way to make a group ends in this one function of PyTorch's."""
    create = c10d._new_process_group_helper
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_group(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.arguments["backend"] = _for_device(call.arguments["backend"])
        group, store = create(*call.args, **call.kwargs)
        if group in c10d._world.pg_map:
            # `get_backend` reads these, under whatever name it was imported.
            c10d._world.pg_map[group] = _for_cuda(c10d._world.pg_map[group][0]), store
            c10d._world.pg_backend_config[group] = _for_cuda(c10d._world.pg_backend_config[group])
        return group, store

    group_type: Any = dist.ProcessGroup
    register = group_type._register_backend

    def register_backend(group: Any, device: torch.device, backend_type: Any, backend: Any = None) -> None:
        if isinstance(backend, ProcessGroupNCCL):
            _backends[group] = backend
        # Gloo and the fake backend list "cuda" beside the device, and both names now mean the device.
        if device not in group._device_types:
            register(group, device, backend_type, backend)

    replace(c10d, _new_process_group_helper=create_group)
    replace(group_type, _register_backend=register_backend)
    dist.Backend.register_backend(BACKEND, ProcessGroupNCCL, devices=[DEVICE_TYPE])


def _redirect_queries() -> None:
    default_for, is_available = dist.get_default_backend_for_device, dist.is_backend_available
    group_type: Any = dist.ProcessGroup
    name_of = group_type.name

    @functools.wraps(default_for)
    def get_default_backend_for_device(device: Any) -> str:
        return _for_cuda(default_for(device))

    @functools.wraps(is_available)
    def is_backend_available(backend: str) -> bool:
        return is_available(backend if is_told_the_truth() else _for_device(backend))

    def name(group: dist.ProcessGroup) -> str:
        return "nccl" if "nccl" in c10d._world.pg_backend_config.get(group, "") else name_of(group)

    replace(group_type, name=name, _get_backend_name=name)
    is_nccl_available = answering(lambda: False, True)
    for home in (dist, c10d):
        replace(home, get_default_backend_for_device=get_default_backend_for_device)
        replace(home, is_backend_available=is_backend_available, is_nccl_available=is_nccl_available)


def split_group(
    parent_pg: dist.ProcessGroup | None = None,
    split_ranks: list[list[int]] | None = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """Each part connects by itself, so that ranks outside the parent group need not take part."""
    if not split_ranks or not all(split_ranks):
        raise ValueError("split_ranks must hold one or more lists of ranks, none of them empty")
    if c10d._get_default_group().bound_device_id is None:
        raise RuntimeError("No device associated with the default pg: give init_process_group a device_id")
    parent = parent_pg or c10d._get_default_group()
    own = next((ranks for ranks in split_ranks if parent.rank() in ranks), None)
    if own is None:
        # Where naming a group counts it, a rank that fell behind would give later groups other names.
        c10d._process_group_name(split_ranks[0], use_hashed_name=True)
        return None if _IS_OLD_SPLIT else dist.GroupMember.NON_GROUP_MEMBER
    members = [dist.get_global_rank(parent, rank) for rank in own]
    backend = backend or dist.get_backend(parent)
    options: dict[str, Any] = {"group_desc": group_desc} | ({} if _IS_OLD_SPLIT else {"sort_ranks": False})
    return dist.new_group(members, timeout, backend, pg_options, use_local_synchronization=True, **options)
