"""Layers whose work is split between ranks by other means than FSDP. With no mesh they work alone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor


def gather_over(mesh: DeviceMesh, x: Tensor, dim: int = 0) -> Tensor:
    """Every rank's `x`, joined. Backward sums what all ranks have computed from it."""
    return DTensor.from_local(x, mesh, [Shard(dim)]).full_tensor(grad_placements=[Partial()])


class GroupedExperts(nn.Module):
    """The weights of all experts in one tensor, which expert parallelism splits by expert."""

    def __init__(self, width: int, count: int = 4) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, width, 6) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, 6, width) / 3)
        self.mesh: DeviceMesh | None = None

    def distribute(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        for name, parameter in list(self.named_parameters()):
            piece = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
            self.register_parameter(name, nn.Parameter(piece, parameter.requires_grad))

    def forward(self, x: Tensor, busy: Sequence[int] = (0, 1, 2, 3)) -> Tensor:
        """Deals the rows of each rank's `x` in turn to the `busy` experts. The others get no token."""
        if self.mesh is None:
            return self._compute(x[None], busy, self.up, self.down, 0)[0]
        up, down = (weight.to_local() for weight in (self.up, self.down))  # type: ignore[attr-defined]
        partial = self._compute(
            gather_over(self.mesh, x[None]), busy, up, down, self.mesh.get_local_rank() * len(up)
        )
        return (
            DTensor.from_local(partial, self.mesh, [Partial()]).redistribute(None, [Shard(0)]).to_local()[0]
        )

    @staticmethod
    def _compute(x: Tensor, busy: Sequence[int], up: Tensor, down: Tensor, first: int) -> Tensor:
        result = x * 0  # which keeps a rank with no tokens in its group's backward
        for turn, expert in enumerate(busy):
            if first <= expert < first + len(up):
                rows = slice(turn, None, len(busy))
                result[:, rows] = (x[:, rows] @ up[expert - first]).tanh() @ down[expert - first]
        return result
