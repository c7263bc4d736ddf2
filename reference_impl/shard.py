"""A parameter at rest: this rank's rows of it, and their gradient."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .config import UnitConfig
from .layout import Layout

# A place where a module keeps a parameter: its table of parameters, and the name in that table.
Slot = tuple[dict[str, Any], str]

_MARK = "_fsdp_shard"


def find_shard(tensor: object) -> "ShardedParameter | None":
    return getattr(tensor, _MARK, None)


class ShardedParameter:
    """Shrinks a parameter to this rank's shard.

    The `nn.Parameter` object is kept where PyTorch allows it, and with it the user's hooks and
    attributes. Units that share a tied parameter share one `ShardedParameter`.
    """

    def __init__(self, param: nn.Parameter, config: UnitConfig) -> None:
        self.param = param
        self.layout = Layout(param, config.topology)
        self.slots: list[Slot] = []
        self.stand_ins: list[tuple[nn.Parameter, list[Slot]]] = []
        self._config = config
        self._unsynced: torch.Tensor | None = None
        self._grad_seen: tuple[torch.Tensor, int] | None = None
        self.mark(param)
        param.grad = None
        self.store(self.layout.shard_of(param.detach()), copy=True)

    def mark(self, tensor: torch.Tensor) -> None:
        """Make `find_shard(tensor)` lead here."""
        setattr(tensor, _MARK, self)

    def store(self, data: torch.Tensor, *, copy: bool = False) -> None:
        """Make `data` the shard, on the device where shards live."""
        grad, self.param.grad = self.param.grad, None
        data = self._place(data, copy=copy)
        if isinstance(self.param, DTensor) or not torch._has_compatible_shallow_copy_type(self.param, data):
            self._replace_param(data)
        else:
            self.param.data = data
        if grad is not None:
            self.param.grad = self._place(grad.to(data.dtype), copy=False)

    def _place(self, data: torch.Tensor, *, copy: bool) -> torch.Tensor:
        if data.is_meta:
            return data.clone()
        data = data.to(self._config.shard_device, copy=copy).contiguous()
        return data.pin_memory() if self._config.pins_memory else data

    def _replace_param(self, data: torch.Tensor) -> None:
        old, self.param = self.param, nn.Parameter(data, self.param.requires_grad)
        inherit(self.param, old)
        self.refill_slots()

    def refill_slots(self) -> None:
        """Show modules the shard, except where a full parameter currently stands in for it."""
        for param, slots in [(self.param, self.slots), *self.stand_ins]:
            for table, name in slots:
                table[name] = param

    def remove_stand_in(self, param: nn.Parameter) -> None:
        self.stand_ins = [entry for entry in self.stand_ins if entry[0] is not param]
        self.refill_slots()

    def add_grad(self, grad: torch.Tensor) -> None:
        """Accumulate a gradient that has been averaged over the ranks."""
        grad = grad.to(self.param.device, self.param.dtype)
        if self.param.grad is None:
            self.param.grad = grad
        else:
            self.param.grad.data.add_(grad)  # Through `.data`, or `take_unsynced` would see a zeroing.

    def keep_unsynced(self, grad: torch.Tensor) -> None:
        """Hold this rank's own full gradient until a backward that synchronises."""
        self._unsynced = grad
        # `optimizer.zero_grad()` must discard it, but only knows `param.grad`: leave one there to watch.
        watched = torch.zeros_like(self.param) if self.param.grad is None else self.param.grad.data
        self.param.grad = watched
        self._grad_seen = (watched, watched._version)

    def take_unsynced(self) -> torch.Tensor | None:
        """Hand over what `keep_unsynced` holds, unless the user has zeroed the gradient since."""
        if self._grad_seen is None:
            return None
        grad, (watched, version) = self._unsynced, self._grad_seen
        self._unsynced = self._grad_seen = None
        zeroed = self.param.grad is not watched or (watched._version != version and not watched.any())
        return None if zeroed else grad


def inherit(new: nn.Parameter, old: torch.Tensor) -> None:
    """Give `new` the attributes and hooks of the parameter that it replaces."""
    vars(new).update(vars(old))
    if old._backward_hooks:
        new._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks
