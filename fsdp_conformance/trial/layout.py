"""Arranges the ranks into the meshes that a setup asks for."""

from dataclasses import dataclass, replace

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdp_conformance.trial.job import Mode
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.setup import Setup


@dataclass(frozen=True)
class Layout:
    mesh: DeviceMesh
    tensor_mesh: DeviceMesh | None
    #: All the ranks that train this model.
    members: tuple[int, ...]
    #: One number for each data-parallel rank, which picks its batches; and this rank's place among them.
    feeds: tuple[int, ...]
    place: int
    context_mesh: DeviceMesh | None = None
    #: With the dimensions "expert_shard" and "expert".
    expert_mesh: DeviceMesh | None = None


def layout_for(rank: Rank, setup: Setup) -> Layout:
    backend = _backend(rank)
    key = (setup.replicas, setup.groups, setup.tensor_parallel, setup.context_parallel, backend)
    if key not in rank.meshes:
        rank.meshes[key] = (
            _split(rank, setup.groups, backend) if setup.groups else _factorise(rank, setup, backend)
        )
    if (ways := setup.expert_parallel) is None:
        return rank.meshes[key]
    experts = further_mesh(rank, expert_shard=rank.world_size // ways, expert=ways)
    return replace(rank.meshes[key], expert_mesh=experts)


def further_mesh(rank: Rank, **sizes: int) -> DeviceMesh:
    """One with these dimensions, beside a layout's own. It is made once."""
    key = (*sizes.items(), _backend(rank))
    if key not in rank.meshes:
        rank.meshes[key] = _mesh(rank, sizes, _backend(rank))
    return rank.meshes[key]


def _backend(rank: Rank) -> str | None:
    """With or without offload: DTensor's caches cannot tell apart meshes that differ only in backend."""
    config = rank.config
    lacks_cpu = config.mode is Mode.PROCESS and "gloo" not in config.backend
    return config.backend_with_cpu if lacks_cpu and rank.adapter.offload_needs_cpu_backend else None


def destroy_layout(rank: Rank, layout: Layout) -> None:
    """Destroy the process group of a layout from `Setup.groups`; the next such trial makes a new one."""
    rank.meshes = {key: other for key, other in rank.meshes.items() if other is not layout}
    dist.destroy_process_group(layout.mesh.get_group())


def _mesh(rank: Rank, sizes: dict[str, int], backend: str | None) -> DeviceMesh:
    return init_device_mesh(
        rank.device.type,
        tuple(sizes.values()),
        mesh_dim_names=tuple(sizes),
        backend_override=dict.fromkeys(sizes, backend) if backend else None,
    )


def _factorise(rank: Rank, setup: Setup, backend: str | None) -> Layout:
    if width := setup.context_parallel:
        world = _mesh(rank, {"data": rank.world_size // width, "context": width}, backend)
        ranks, folded = tuple(range(rank.world_size)), world._flatten("shard", backend_override=backend)
        return Layout(folded, None, ranks, ranks[::width], rank.index // width, world["context"])
    width = setup.tensor_parallel or 1
    shards = rank.world_size // (setup.replicas or 1) // width
    wanted = {"replicate": setup.replicas, "shard": shards, "tensor": setup.tensor_parallel}
    sizes = {name: size for name, size in wanted.items() if size is not None}
    world = _mesh(rank, sizes, backend)
    members = tuple(range(rank.world_size))
    if setup.tensor_parallel is None:
        return Layout(world, None, members, members, rank.index)
    return Layout(world[tuple(sizes)[:-1]], world["tensor"], members, members[::width], rank.index // width)


def _split(rank: Rank, groups: tuple[tuple[int, ...], ...], backend: str | None) -> Layout:
    # Every rank makes every group.
    made = {members: dist.new_group(list(members), backend=backend) for members in groups}
    members = next(members for members in groups if rank.index in members)
    mesh = DeviceMesh.from_group(made[members], rank.device.type, mesh_dim_names=("shard",))
    return Layout(mesh, None, members, members, members.index(rank.index))
