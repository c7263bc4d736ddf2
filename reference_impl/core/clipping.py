"""Clip gradients by the norm of the whole model's, of which each rank holds only a part."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist

from .reduce import widest
from .shard import find_shard, local_grad


@torch.no_grad()
def clip_grad_norm_(
    parameters: Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """Like `torch.nn.utils.clip_grad_norm_`, which would see only this rank's shards. Collective."""
    params, norm_type = list(parameters), float(norm_type)
    if norm_type <= 0:
        raise ValueError(f"norm_type must be positive, but got {norm_type}")
    if not params:
        return torch.tensor(0.0)
    total = _total_norm(params, norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of order {norm_type} of the gradients is non-finite, so they cannot be "
            "clipped. Set error_if_nonfinite=False to scale them by it anyway."
        )
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    grads = [grad for param in params if (grad := local_grad(param)) is not None]
    factors = {device: factor.to(device) for device in {grad.device for grad in grads}}
    for grad in grads:
        grad.mul_(factors[grad.device])
    return total


def _total_norm(params: list[torch.Tensor], order: float) -> torch.Tensor:
    """A norm of norms is the norm of all their elements, as long as each element is counted once."""
    shards = [shard for param in params if (shard := find_shard(param))]
    device = shards[0].layout.topology.device if shards else params[0].device
    dtype = widest([torch.float32, *(param.dtype for param in params if param.is_floating_point())])
    spread: dict[tuple[dist.ProcessGroup, ...], list[torch.Tensor]] = defaultdict(list)
    for param in params:
        shard = find_shard(param)
        norms = spread[shard.layout.groups if shard else ()]  # Even without gradients, a rank takes part.
        if (grad := local_grad(param)) is not None and grad.numel() > 0:
            norms.append(torch.linalg.vector_norm(grad, order, dtype=dtype).to(device))
    totals = []
    for groups, norms in spread.items():
        norm = _norm_of([*norms, torch.zeros((), dtype=dtype, device=device)], order)
        for group in groups:
            everyone = [torch.empty_like(norm) for _ in range(group.size())]
            dist.all_gather(everyone, norm, group=group)
            norm = _norm_of(everyone, order)
        totals.append(norm)
    return _norm_of(totals, order)


def _norm_of(norms: list[torch.Tensor], order: float) -> torch.Tensor:
    return torch.linalg.vector_norm(torch.stack(norms), order)
