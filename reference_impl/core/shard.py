"""A parameter at rest: this rank's rows of it, and their gradient."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .annotations import Annotation
from .config import UnitConfig
from .dtensors import Distribution, local_part
from .layout import Layout

# A place where a module keeps a parameter: its table of parameters, and the name in that table.
Slot = tuple[dict[str, Any], str]

_MARK = "_fsdp_shard"


def find_shard(tensor: object) -> "ShardedParameter | None":
    return getattr(tensor, _MARK, None)


def local_grad(param: torch.Tensor) -> torch.Tensor | None:
    """The elements of a parameter's gradient that this rank holds."""
    return local_part(param.grad) if param.grad is not None and find_shard(param) else param.grad


@dataclass(frozen=True)
class Split:
    """How one parameter is to be sharded. Without a `distribution` the shard is a plain tensor."""

    layout: Layout
    distribution: Distribution | None = None
    mesh: DeviceMesh | None = None  # Of the data-parallel ranks alone.
    annotation: Annotation | None = None


class ShardedParameter:
    """Shrinks a parameter to this rank's shard.

    The `nn.Parameter` object is kept where PyTorch allows it, and with it the user's hooks and
    attributes. Units that share a tied parameter share one `ShardedParameter`.
    """

    def __init__(self, param: nn.Parameter, owner: nn.Module, config: UnitConfig, split: Split) -> None:
        self.param = param
        self.owner = weakref.ref(owner)
        self.layout = split.layout
        self.distribution = split.distribution
        self.mesh = split.mesh
        self.annotation = split.annotation
        self.slots: list[Slot] = []
        self.stand_ins: list[tuple[nn.Parameter, list[Slot]]] = []
        #: Summed over the shard group, and not yet over replicas.
        self.partial_sum: torch.Tensor | None = None
        self.config = config
        #: While its module is being moved from the device.
        self.may_leave = False
        self._unsynced: torch.Tensor | None = None
        self._grad_seen: tuple[torch.Tensor, int] | None = None
        self._own_grad_dtype: torch.dtype | None = None
        self.mark(param)
        self.note_grad_dtype()
        param.grad = None
        value = param.detach() if self.annotation is None else self.annotation.value(param.detach())
        self.store(self.layout.shard_of(value), copy=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a parameter is no shard, and must not take the process groups along."""
        return type(None), ()

    @property
    def local(self) -> torch.Tensor:
        return self.unwrap(self.param)

    @property
    def grad_dtype(self) -> torch.dtype:
        return self.param.grad_dtype or self.param.dtype

    def note_grad_dtype(self) -> None:
        """Remember one that the user has set: casts and loads make parameters without it."""
        if getattr(self.param, "_has_grad_dtype_override", self.param.grad_dtype != self.param.dtype):
            self._own_grad_dtype = self.param.grad_dtype

    def take_grad_of_own_dtype(self) -> torch.Tensor | None:
        """A cast or a move makes a new DTensor, which refuses this gradient until it has that dtype again."""
        if self.distribution is None or self._own_grad_dtype is None:
            return None
        grad, self.param.grad = self.param.grad, None
        return grad

    def wrap(self, data: torch.Tensor) -> torch.Tensor:
        """A tensor of the shard's shape, in the form in which users see the shard."""
        return data if self.distribution is None else self.distribution.wrap(data)

    def unwrap(self, tensor: torch.Tensor) -> torch.Tensor:
        """The inverse of `wrap`."""
        data = local_part(tensor)
        return data if data.dim() else data.view(1)

    def mark(self, tensor: torch.Tensor) -> None:
        """Make `find_shard(tensor)` lead here."""
        setattr(tensor, _MARK, self)

    def store(self, data: torch.Tensor, *, copy: bool = False) -> None:
        """Make `data` the shard, on the device where shards live."""
        grad, self.param.grad = self.param.grad, None
        data = self.wrap(self._place(data, copy=copy))
        is_subclass = isinstance(self.param, DTensor) or isinstance(data, DTensor)
        if is_subclass or not torch._has_compatible_shallow_copy_type(self.param, data):
            self._replace_param(data)
        else:
            self.param.data = data
        if grad is not None:
            self.param.grad = self.wrap(self._place(self.unwrap(grad).to(self.grad_dtype), copy=False))

    def adopt(self, param: nn.Parameter) -> None:
        """Take for the shard what a cast, a move or a load has left in one of its slots."""
        if self.distribution is None:
            self.store(param.detach())
        else:
            self.note_grad_dtype()
            self.param = param
            self.mark(param)
            self.note_grad_dtype()
            if self._own_grad_dtype is not None and param.grad is None:
                param.grad_dtype = self._own_grad_dtype
            if not (param.is_meta or self.may_leave) and self.local.device != self.config.shard_device:
                self.store(self.local.detach())
            elif not param.is_meta and self.config.pins_memory:
                param._local_tensor = local_part(param).pin_memory()  # type: ignore[attr-defined]
        self.refill_slots()

    def adopt_replacement(self) -> None:
        """Users may assign another DTensor that is sharded in the same way."""
        if self.distribution is None or self.stand_ins:
            return
        for table, name in self.slots:
            found = table.get(name)
            if (found is not self.param or find_shard(found) is not self) and self.distribution.describes(
                found
            ):
                self.adopt(table[name])

    def _place(self, data: torch.Tensor, *, copy: bool) -> torch.Tensor:
        if data.is_meta:
            return data.clone()
        data = data.to(self.config.shard_device, copy=copy).contiguous()
        return data.pin_memory() if self.config.pins_memory else data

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
        grad = grad.to(self.param.device, self._kept_dtype())
        if self.param.grad is None:
            self.param.grad = self.wrap(grad)
        else:
            self.unwrap(self.param.grad).data.add_(
                grad
            )  # Through `.data`, or `take_unsynced` would see a zeroing.

    def _kept_dtype(self) -> torch.dtype:
        low = self.config.precision.param_dtype
        if low is None or not self.config.keeps_low_precision_grads:
            return self.grad_dtype
        self.param.grad_dtype = None  # Any will do.
        return low

    def keep_unsynced(self, grad: torch.Tensor) -> None:
        """Hold this rank's own full gradient until a backward that synchronises."""
        self._unsynced = grad
        # `optimizer.zero_grad()` must discard it, but only knows `param.grad`: leave one there to watch.
        before = self.param.grad
        watched = self.wrap(
            torch.zeros_like(self.local, dtype=self._kept_dtype())
            if before is None
            else self.unwrap(before).data
        )
        self.param.grad = watched
        self._grad_seen = (watched, watched._version)

    def take_unsynced(self) -> torch.Tensor | None:
        """Hand over what `keep_unsynced` holds, unless the user has zeroed the gradient since."""
        if self._grad_seen is None:
            return None
        grad, (watched, version) = self._unsynced, self._grad_seen
        self._unsynced = self._grad_seen = None
        zeroed = self.param.grad is not watched or (
            watched._version != version and not local_part(watched).any()
        )
        return None if zeroed else grad


def copy_attributes(new: torch.Tensor, old: torch.Tensor) -> None:
    """All but those by which a tensor subclass holds its data."""
    for name, value in vars(old).items():
        if type(old) is nn.Parameter or not isinstance(value, torch.Tensor):
            vars(new).setdefault(name, value)


def inherit(new: nn.Parameter, old: torch.Tensor) -> None:
    """Give `new` the attributes and hooks of the parameter that it replaces."""
    copy_attributes(new, old)
    if old.grad_dtype != old.dtype:
        new.grad_dtype = old.grad_dtype
    if old._backward_hooks:
        new._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks
