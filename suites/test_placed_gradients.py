"""A tensor-parallel operator may give a parameter's gradient any placement, whatever the parameter's own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fsdp_conformance import FSDPTest, FullyShard, Precision, conforms, grid
from fsdp_conformance.models import TensorParallel

PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "replicated": Replicate(), "partial": Partial()}


BF16 = torch.bfloat16
SETUPS: dict[str, dict[str, Any]] = {
    "mixed_precision": {"tensor_parallel": 2, "precision": Precision(BF16, torch.float32)},
    "cast": {"tensor_parallel": 2, "cast": BF16},
    "hybrid": {"replicas": 2, "precision": Precision(BF16), "cast": torch.float64},
}


def is_misdescribed(tensor: Tensor | None) -> bool:
    """Operators are planned by a DTensor's record of its shape and dtype. Most overlook a wrong one."""
    if not isinstance(tensor, DTensor):
        return False
    record: Any = tensor._spec.tensor_meta
    return (record.shape, {record.dtype, tensor.to_local().dtype}) != (tensor.shape, {tensor.dtype})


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

    @grid(setup=SETUPS)
    @conforms("placed_gradients.description")
    def test_dtensors_describe_themselves(self, setup: str) -> None:
        """In forward, between forward and backward, and after it."""
        drive = self.drive(partial(TensorParallel, 1), through=FullyShard(), **SETUPS[setup])
        wrong: set[str] = set()

        def look(*_: object) -> None:
            for name, parameter in drive.model.named_parameters():
                wrong.update({name} if is_misdescribed(parameter) else ())
                wrong.update({f"{name}.grad"} if is_misdescribed(parameter.grad) else ())

        drive.model.blocks[0].up.register_forward_pre_hook(look)
        for sync in (False, True):
            with drive.microbatch(last=sync, sync=sync):
                forward = drive.forward()
                look()
                drive.backward(forward)
            look()
        wrong |= {name for name, p in drive.model.named_parameters() if not isinstance(p.grad, DTensor)}
        self.assertEqual(wrong, set(), "DTensors that are missing, or whose record differs from them")
