"""What a sharded module does differently from any other `nn.Module`, whichever API made it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn

from .clipping import clip_grad_norm_
from .forward import ForwardPass, run_forward
from .tree import settle, unit_of, units_in
from .unit import Unit


class ShardedModule(nn.Module):
    _fsdp_unit: Unit
    _fsdp_forward_pass: ForwardPass

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """Clip by the norm of all ranks' gradients together, and return that norm. Collective."""
        settle(self)
        return clip_grad_norm_(self.parameters(), max_norm, norm_type, error_if_nonfinite)

    def set_order_check(self, enabled: bool) -> None:
        """Switch the check for diverging ranks, which costs one tiny collective for each large one."""
        for unit in units_in(self):
            unit.config.check_order = enabled

    def zero_grad(self, set_to_none: bool = True) -> None:
        forward_pass = self._fsdp_forward_pass
        if not forward_pass.is_running:
            forward_pass.backward_pass.recover()
        super().zero_grad(set_to_none)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Casts and `to_empty` act on the shards. After a move they return to where the policy wants them.

        Only DTensors leave the device when they are told to, as PyTorch's do.
        """
        self._fsdp_forward_pass.settle()
        attributes = {shard: dict(vars(shard.param)) for shard in self._fsdp_unit.shards}
        outer_may_leave = {shard: shard.may_leave for shard in attributes}
        for shard in attributes:
            shard.note_grad_dtype()
            # A tied shard comes here once for each of its units, and may have left already.
            shard.may_leave = shard.config.shard_device == shard.config.device and not shard.param.is_meta
        grads = {shard: grad for shard in attributes if (grad := shard.take_grad_of_own_dtype()) is not None}
        offloaded = {
            id(tensor): shard.config.shard_device
            for shard in attributes
            for tensor in (shard.param, shard.param.grad)
            if shard.config.shard_device != shard.config.device
        }

        def staying_offloaded(tensor: torch.Tensor) -> torch.Tensor:
            """Bringing a DTensor back later would make a new parameter, which no optimizer holds."""
            result = fn(tensor)
            return result if result.is_meta else result.to(offloaded.get(id(tensor), result.device))

        super()._apply(staying_offloaded, recurse)
        own_tables = {id(module._parameters) for module in self.modules()}
        for shard, slots in self._fsdp_unit.slots.items():
            for table, name in [slot for slot in slots if id(slot[0]) in own_tables][-1:]:
                # PyTorch may have put a new parameter there.
                table[name].__dict__.update(attributes[shard])
                shard.adopt(table[name])
            shard.may_leave = outer_may_leave[shard]
        for shard, grad in grads.items():
            if grad.device != shard.param.device:  # In place: an unsynced backward watches this object.
                torch.utils.swap_tensors(grad, grad.to(shard.param.device))
            shard.param.grad = grad
        return self


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Gather the module's unit for this method as for `forward`. Does nothing to an unsharded module."""
    if unit_of(module) is None:
        return
    if not callable(method := getattr(module, method_name, None)):
        raise ValueError(f"{type(module)} does not have a method {method_name}")

    @wraps(method)
    def gathered(*args: Any, **kwargs: Any) -> Any:
        return run_forward(module, method, args, kwargs)

    setattr(module, method_name, gathered)
