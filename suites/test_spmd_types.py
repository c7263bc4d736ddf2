"""Plain parameters that `spmd_types` annotates, under `fully_shard` with `dp_mesh_dims`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import debug

from fsdp_conformance import Change, FSDPTest, conforms, grid, needs_api, needs_extra

WHOLE = torch.arange(32.0).view(8, 4)
#: name -> the dimensions of the mesh
ORDERS = {"data_first": ("data", "tensor"), "tensor_first": ("tensor", "data")}


class Scale(nn.Module):
    """Each rank's gradient is exactly its input."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight: Any = nn.Parameter(weight.clone())

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x


@needs_api(Change.SPMD_TYPES)
@needs_extra("spmd-types", "spmd_types.checker")
class TestSPMDTypes(FSDPTest):
    world_size = 4

    def mesh(self, order: str = "data_first") -> DeviceMesh:
        # DTensor's caches would put an earlier case's equal mesh on the parameter, which PyTorch rejects.
        debug._clear_sharding_prop_cache()
        return init_device_mesh(self.device.type, (2, 2), mesh_dim_names=ORDERS[order])

    def annotated(self, kind: str, mesh: DeviceMesh, axes: tuple[str, ...] = ("data", "tensor")) -> Scale:
        import spmd_types as spmd

        own = WHOLE.chunk(2, 1)[mesh.get_local_rank("tensor")] if kind == "split" else WHOLE
        model = Scale(own.to(self.device))
        types = {
            "data": spmd.R,
            "tensor": {"split": spmd.S(1), "replicated": spmd.R, "invariant": spmd.I}[kind],
        }
        spmd.assert_type(model.weight, {mesh.get_group(name): types[name] for name in axes})
        return model

    def shard(self, model: Scale, mesh: DeviceMesh, **options: Any) -> None:
        dims = self.api.DataParallelMeshDims(shard="data")
        self.api.fully_shard(model, mesh=mesh, dp_mesh_dims=dims, **options)

    @grid(kind=("split", "replicated", "invariant"), order=ORDERS)
    @conforms("spmd_types.placements")
    def test_weight_and_gradient(self, kind: str, order: str) -> None:
        mesh = self.mesh(order)
        model = self.annotated(kind, mesh)
        self.shard(model, mesh, mp_policy=self.api.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        data, tensor = mesh.get_local_rank("data"), mesh.get_local_rank("tensor")
        x = (1.0 + 2 * data) * (1 if kind == "invariant" else 8**tensor)
        model(torch.full((), x, device=self.device)).sum().backward()
        columns = {"split": [2.0, 2.0, 16.0, 16.0], "replicated": [18.0] * 4, "invariant": [2.0] * 4}[kind]
        found = {"weight": model.weight.full_tensor(), "gradient": model.weight.grad.full_tensor()}
        self.compare.identical(
            "the", found, {"weight": WHOLE, "gradient": torch.tensor(columns).expand(8, 4)}
        )

    @grid(annotation=("full", "without_data"))
    @conforms("spmd_types.in-forward")
    def test_types_in_forward(self, annotation: str) -> None:
        import spmd_types as spmd
        from spmd_types.checker import typecheck

        mesh = self.mesh()
        data, tensor = (spmd.MeshAxis.of(mesh.get_group(name)) for name in ORDERS["data_first"])
        model = self.annotated("split", mesh, ("data", "tensor") if annotation == "full" else ("tensor",))
        x, seen = torch.ones((), device=self.device), []
        with spmd.set_current_mesh(mesh):
            self.shard(model, mesh, reshard_after_forward=True)
            model.register_forward_pre_hook(lambda *_: seen.append(model.weight))
            spmd.assert_type(x, {data: spmd.V, tensor: spmd.R})
            for _ in range(2):
                with typecheck():
                    output = model(x)
                found = type(seen[-1]), dict(spmd.get_local_type(seen[-1]))
                self.assertEqual(found, (nn.Parameter, {data: spmd.R, tensor: spmd.V}))
                output.sum().backward()
