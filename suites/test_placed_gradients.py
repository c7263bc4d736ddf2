"""A tensor-parallel operator may give a parameter's gradient any placement, whatever the parameter's own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fsdp_conformance import FSDPTest, conforms, grid

PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "replicated": Replicate(), "partial": Partial()}


class Given(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: DTensor, gradient: DTensor) -> Tensor:
        context.gradient = gradient
        return weight.to_local().sum()

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[DTensor, None]:  # type: ignore[override]
        return context.gradient, None


class Receiving(nn.Module):
    def __init__(self, weight: DTensor, gradient: DTensor) -> None:
        super().__init__()
        self.weight, self.gradient = nn.Parameter(weight), gradient

    def forward(self, x: Tensor) -> Tensor:
        return Given.apply(self.weight, self.gradient) + x.sum()


class TestPlacedGradients(FSDPTest):
    world_size = 4

    @grid(weight=list(PLACEMENTS)[:-1], gradient=PLACEMENTS)
    @conforms("placed_gradients.mean")
    def test_beside_tensor_parallel(self, weight: str, gradient: str) -> None:
        mesh = init_device_mesh(self.device.type, (2, 2), mesh_dim_names=("data", "tensor"))
        values = torch.arange(32.0, device=self.device).view(8, 4)
        own = values * (1 + 2 * mesh.get_local_rank("data"))
        if gradient == "partial":
            placed = DTensor.from_local(
                own * (3 - 5 * mesh.get_local_rank("tensor")), mesh["tensor"], [Partial()]
            )
        else:
            placed = distribute_tensor(own, mesh["tensor"], [PLACEMENTS[gradient]])
        model: Any = Receiving(distribute_tensor(values, mesh["tensor"], [PLACEMENTS[weight]]), placed)
        self.api.fully_shard(model, mesh=mesh["data"])
        model(values).backward()
        self.compare.identical("the", {"gradient": model.weight.grad.full_tensor()}, {"gradient": 2 * values})
