"""`torch.amp.GradScaler` for shards: an overflow on one rank makes every rank skip the step."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ..core.dtensors import local_part
from ..core.shard import find_shard
from ..core.topology import default_device_type


class ShardedGradScaler(torch.amp.GradScaler):
    """The ranks of `process_group` skip a step together.

    By default those are all ranks, or for the DTensors of `fully_shard` the ranks of their meshes.
    """

    def __init__(
        self,
        device: str | None = None,
        init_scale: float = 2.0**16,
        backoff_factor: float = 0.5,
        growth_factor: float = 2.0,
        growth_interval: int = 2000,
        enabled: bool = True,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            device or default_device_type(),
            init_scale,
            growth_factor,
            backoff_factor,
            growth_interval,
            enabled,
        )
        self.process_group = process_group

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Stored states may hold only the scale and the count of good steps."""
        super().load_state_dict(state_dict and self.state_dict() | state_dict)

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool = True
    ) -> dict[torch.device, torch.Tensor]:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        overflowed = found_inf.clone()  # A rank without any gradient takes part too.
        for device, grads in _local_gradients(params).items():
            flag = torch.zeros_like(found_inf, device=device)
            torch._amp_foreach_non_finite_check_and_unscale_(grads, flag, inv_scale.to(device))
            overflowed += flag.to(overflowed.device)
        for group in self._groups(params):
            dist.all_reduce(overflowed, dist.ReduceOp.MAX, group=group)
        return {overflowed.device: overflowed}

    def _groups(self, params: list[torch.Tensor]) -> list[dist.ProcessGroup | None]:
        layouts = [shard.layout for param in params if (shard := find_shard(param)) and shard.distribution]
        if self.process_group is not None or not layouts:
            return [self.process_group]
        # Replicas hold equal gradients, and so come to the same answer by themselves.
        return list(dict.fromkeys(group for layout in layouts for group in layout.groups))


def _local_gradients(params: list[torch.Tensor]) -> dict[torch.device, list[torch.Tensor]]:
    by_device = defaultdict(list)
    for grad in (local_part(param.grad) for param in params if param.grad is not None):
        by_device[grad.device].append(grad._values() if grad.is_sparse else grad)
    return by_device
