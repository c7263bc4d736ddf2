"""The arguments and calls that `fully_shard` refuses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fsdp_conformance import Change, FSDPTest, conforms, grid, needs_api


def layer() -> nn.Module:
    return nn.Linear(3, 5)


def reset_inner(api: Any, mesh: Any) -> None:
    model = api.fully_shard(nn.Sequential(api.fully_shard(layer(), mesh=mesh(2))), mesh=mesh(2))
    model(torch.ones(3, device=model[0].weight.device))
    model[0].reset_iter_state()


def run_on_meta(api: Any, mesh: Any) -> None:
    api.fully_shard(layer().to("meta"), mesh=mesh(2))(torch.ones(3))


def unnamed(mesh: Any) -> Any:
    return init_device_mesh(mesh.device_type, mesh.shape)


def allocate_for_a_custom_collective(setter: str, api: Any, mesh: Any) -> None:
    unit = api.fully_shard(layer(), mesh=mesh(2))
    getattr(unit, setter)(object())
    unit.set_allocate_memory_from_process_group_for_comm(True)


def set_on_two_meshes(setter: str, api: Any, mesh: Any) -> None:
    own = api.ShardPlacementResult(Shard(0), api.HSDPMeshInfo(mesh(2, 1), 1, 0))
    unit = api.fully_shard(layer(), mesh=mesh(2), shard_placement_fn=lambda p: own if p.dim() == 2 else None)
    getattr(unit, setter)(print)


def name_dimensions(placements: list[Any], names: tuple[str, str], api: Any, mesh: Any) -> None:
    model = nn.Linear(4, 4, bias=False)
    weight = distribute_tensor(model.weight.detach(), mesh(1, 2), placements)
    model.weight = nn.Parameter(weight)
    api.fully_shard(model, mesh=weight.device_mesh, dp_mesh_dims=api.DataParallelMeshDims(*names))


#: name -> the exception, and a function of the API and of `mesh(*shape)` that deserves it
MISUSES: dict[str, tuple[type[Exception], Callable[[Any, Any], object]]] = {
    "three_dimensions": (ValueError, lambda api, mesh: api.fully_shard(layer(), mesh=mesh(1, 1, 2))),
    "reshard_to_zero": (
        ValueError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2), reshard_after_forward=0),
    ),
    "reshard_to_text": (
        ValueError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2), reshard_after_forward="yes"),
    ),
    "set_reshard_to_number": (
        ValueError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2)).set_reshard_after_forward(2),
    ),
    "absent_dimension": (
        AssertionError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2), shard_placement_fn=lambda p: Shard(2)),
    ),
    "prefetch_plain_module": (
        ValueError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2)).set_modules_to_forward_prefetch([layer()]),
    ),
    "share_with_plain_module": (ValueError, lambda api, mesh: api.share_comm_ctx([layer()])),
    "absent_method": (
        ValueError,
        lambda api, mesh: api.register_fsdp_forward_method(api.fully_shard(layer(), mesh=mesh(2)), "absent"),
    ),
    "hook_stream_with_replicas": (
        ValueError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2, 1)).set_all_reduce_hook(
            print, stream=object()
        ),
    ),
    "still_on_meta": (RuntimeError, run_on_meta),
    "unnamed_dimensions": (
        AssertionError,
        lambda api, mesh: api.fully_shard(layer(), mesh=unnamed(mesh(1, 2))),
    ),
    "backward_prefetch_plain_module": (
        ValueError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2)).set_modules_to_backward_prefetch([layer()]),
    ),
    **{
        f"allocate_after_{setter}": (AssertionError, partial(allocate_for_a_custom_collective, setter))
        for setter in ("set_custom_all_gather", "set_custom_reduce_scatter")
    },
}
NEWER_MISUSES: dict[str, tuple[type[Exception], Callable[[Any, Any], object]]] = {
    "replicate_as_placement": (
        ValueError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2), shard_placement_fn=lambda p: Replicate()),
    ),
    "no_dimension": (ValueError, lambda api, mesh: api.DataParallelMeshDims()),
    "unknown_dimension": (
        ValueError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2), dp_mesh_dims=api.DataParallelMeshDims("z")),
    ),
    "plain_parameters": (
        ValueError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2), dp_mesh_dims=api.DataParallelMeshDims("a")),
    ),
    "no_buffers": (
        ValueError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2)).set_reduce_scatter_max_input_buffers(0),
    ),
    "buffers_as_bool": (
        TypeError,
        lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2)).set_reduce_scatter_max_input_buffers(True),
    ),
    "reset_inner_unit": (RuntimeError, reset_inner),
    "dimensions_of_an_unnamed_mesh": (
        ValueError,
        lambda api, mesh: api.fully_shard(
            layer(), mesh=unnamed(mesh(2)), dp_mesh_dims=api.DataParallelMeshDims("a")
        ),
    ),
    "unknown_replica_dimension": (ValueError, partial(name_dimensions, [Replicate()] * 2, ("b", "z"))),
    "shard_dimension_in_use": (ValueError, partial(name_dimensions, [Replicate(), Shard(0)], ("b", "a"))),
    "replica_dimension_in_use": (ValueError, partial(name_dimensions, [Replicate(), Shard(0)], ("a", "b"))),
    **{
        f"{setter}_on_two_meshes": (ValueError, partial(set_on_two_meshes, setter))
        for setter in ("set_custom_all_gather", "set_custom_reduce_scatter", "set_all_reduce_hook")
    },
}


class TestArguments(FSDPTest):
    def check(self, error: type[Exception], misuse: Callable[[Any, Any], object]) -> None:
        def mesh(*shape: int) -> Any:
            return init_device_mesh(self.device.type, shape, mesh_dim_names=tuple("abc"[: len(shape)]))

        self.assertRaises(error, misuse, self.api, mesh)

    @grid(misuse=MISUSES)
    @conforms("arguments.refused")
    def test_refused(self, misuse: str) -> None:
        self.check(*MISUSES[misuse])

    @grid(misuse=NEWER_MISUSES)
    @conforms("arguments.refused")
    @needs_api("DataParallelMeshDims", "FSDPModule.set_reduce_scatter_max_input_buffers")
    def test_newer_refused(self, misuse: str) -> None:
        self.check(*NEWER_MISUSES[misuse])

    @conforms("arguments.uneven-columns")
    @needs_api(before=Change.UNEVEN_ANY_DIMENSION)
    def test_refused_uneven_columns(self) -> None:
        by_columns = {"shard_placement_fn": lambda p: Shard(p.dim() - 1)}
        self.check(
            NotImplementedError, lambda api, mesh: api.fully_shard(layer(), mesh=mesh(2), **by_columns)
        )

    @grid(world_size=(3,))
    @conforms("arguments.refused")
    def test_group_size_that_does_not_divide(self) -> None:
        self.check(
            ValueError, lambda api, mesh: api.fully_shard(layer(), mesh=mesh(3), reshard_after_forward=2)
        )
