"""Dynamic loss scaling for float16. An overflow in one rank's shards makes every rank skip the step."""

from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from .shard import find_shard, local_grad


class ShardedGradScaler:
    """Used like `torch.amp.GradScaler`. `unscale_` and `step` are collective, and `device` is not needed."""

    def __init__(
        self,
        device: str | None = None,
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        if not (init_scale > 0 and growth_factor > 1 and 0 < backoff_factor < 1):
            raise ValueError("Expected init_scale > 0, growth_factor > 1 and 0 < backoff_factor < 1.")
        self._scale = float(init_scale)
        self._growth_factor = growth_factor
        self._backoff_factor = backoff_factor
        self._growth_interval = growth_interval
        self._good_steps = 0
        self._overflowed: dict[Optimizer, bool] = {}  # The optimizers unscaled since the last update.

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self._scale

    @torch.no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        if optimizer in self._overflowed:
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()."
            )
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for param in params:
            if (grad := local_grad(param)) is not None:
                grad.div_(self._scale)
        self._overflowed[optimizer] = _any_rank_overflowed(params)

    def step(self, optimizer: Optimizer) -> Any:
        if optimizer not in self._overflowed:
            self.unscale_(optimizer)
        return None if self._overflowed[optimizer] else optimizer.step()

    def update(self) -> None:
        if any(self._overflowed.values()):
            self._scale *= self._backoff_factor
            self._good_steps = 0
        else:
            self._good_steps += 1
        if self._good_steps >= self._growth_interval:
            self._scale *= self._growth_factor
            self._good_steps = 0
        self._overflowed.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "_growth_tracker": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale, self._good_steps = state["scale"], state["_growth_tracker"]


def _any_rank_overflowed(params: list[torch.Tensor]) -> bool:
    layouts = [shard.layout for param in params if (shard := find_shard(param))]
    device = layouts[0].topology.device if layouts else params[0].device
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    for param in params:
        if (grad := local_grad(param)) is not None:
            flag += grad.isfinite().all().logical_not().to(device)
    # Replicas hold equal gradients, and so come to the same answer by themselves.
    for group in dict.fromkeys(group for layout in layouts for group in layout.groups):
        dist.all_reduce(flag, dist.ReduceOp.MAX, group=group)
    return bool(flag.item())
