"""`torch.amp.GradScaler` for plain shards: an overflow on one rank makes every rank skip the step."""

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ..topology import default_device_type


class ShardedGradScaler(torch.amp.GradScaler):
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

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool = True
    ) -> dict[torch.device, torch.Tensor]:
        overflowed = found_inf.clone()  # A rank without any gradient takes part too.
        if any(p.is_cpu for group in optimizer.param_groups for p in group["params"]):
            # PyTorch would copy them to the host without waiting for the copy.
            inv_scale, found_inf = inv_scale.cpu(), found_inf.cpu()
        for flag in super()._unscale_grads_(optimizer, inv_scale, found_inf, True).values():
            overflowed += flag.to(overflowed.device)
        dist.all_reduce(overflowed, dist.ReduceOp.MAX, group=self.process_group)
        return {overflowed.device: overflowed}
