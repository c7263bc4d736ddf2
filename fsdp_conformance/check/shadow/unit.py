"""What both stand-ins are made of: unsharded parameters, cast for the forward and averaged over ranks."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from fsdp_conformance.adapters.namespace import torch_has
from fsdp_conformance.observe.memory import local_piece
from fsdp_conformance.spec.releases import Change

#: Every unit, in the order in which they were made, which is the same on all ranks.
_units: list["weakref.ref[Unit]"] = []
#: The dtypes that the script's options ask for. The coarsest sets the tolerance.
dtypes_in_use: set[torch.dtype] = {torch.float32}


class Weight:
    """A parameter. The optimizer sees the `resting` one, and forward and backward the `working` one."""

    def __init__(self, parameter: Any, groups: list[dist.ProcessGroup], dtype: torch.dtype | None) -> None:
        self.slots: list[tuple[nn.Module, str]] = []
        self.groups, self.dtype = groups, dtype
        #: For a parameter that was a DTensor before FSDP got it: its mesh and placements.
        self.inner: tuple[Any, Any] | None = None
        if isinstance(parameter, DTensor):
            self.inner = parameter.device_mesh, parameter.placements
        #: The dimensions of that mesh which `groups` span.
        self.data_dims: list[int] = []
        self.is_hsdp = False
        self.resting: Any = parameter
        self.working: Any = None
        self.unreduced: Tensor | None = None
        self._grad_dtypes: list[torch.dtype | None] = []

    def note_grad_dtype(self, parameter: Any) -> None:
        """FSDP2 remembers one that was set, through the casts and loads that make new parameters."""
        if torch_has(Change.GRAD_DTYPE) and parameter._has_grad_dtype_override:
            self._grad_dtypes = [parameter.grad_dtype]
            dtypes_in_use.update(filter(None, self._grad_dtypes))
        for dtype in self._grad_dtypes:
            self.resting.grad_dtype = dtype

    @property
    def shown(self) -> Any:
        module, name = self.slots[0]
        return module._parameters[name]

    def values_for_forward(self, device: torch.device, in_full_precision: bool = False) -> Tensor:
        values = local_piece(self.resting).detach().to(device)
        narrows = self.dtype and values.is_floating_point() and not in_full_precision
        return values.to(self.dtype) if narrows else values

    def use_working(self, device: torch.device, in_full_precision: bool) -> None:
        if self.shown is self.working:
            return
        self.resting = self.shown
        if isinstance(self.resting, DTensor):
            self.note_grad_dtype(self.resting)
        values = self.values_for_forward(device, in_full_precision)
        if self.working is None or self.working.dtype != values.dtype:
            values = values.clone()
            if self.inner:
                shape = {"shape": self.resting.shape, "stride": self.resting.stride()}
                values = DTensor.from_local(values, *self.inner, run_check=False, **shape)
            self.working = nn.Parameter(values, requires_grad=False)
        else:
            local_piece(self.working).data.copy_(values)
        self.working.requires_grad_(self.resting.requires_grad)
        self.put(self.working)

    def use_resting(self) -> None:
        if self.working is not None and self.shown is self.working:
            self.put(self.resting)
        self._hide_attribute()

    def linger(self) -> None:
        """`parameters()` has the resting one, while the module's attribute still takes part in backward."""
        for module, name in self.slots:
            vars(module)[name] = self.working

    def _hide_attribute(self) -> None:
        for module, name in self.slots:
            vars(module).pop(name, None)

    def put(self, parameter: Any) -> None:
        self._hide_attribute()
        for module, name in self.slots:
            module._parameters[name] = parameter

    def take_gradient(self) -> bool:
        if self.working is None or (gradient := self.working.grad) is None:
            return False
        self.working.grad = None
        gradient = _widened(gradient.to_dense() if gradient.is_sparse else gradient)
        if self.inner:
            mesh, placements = self.inner
            wanted = [gradient.placements[i] if i in self.data_dims else p for i, p in enumerate(placements)]
            gradient = gradient.redistribute(mesh, wanted).to_local()
        self.unreduced = gradient if self.unreduced is None else self.unreduced + gradient
        return True

    def average(self, divisor: float | None) -> Tensor | None:
        """`None` if no rank has a gradient."""
        like = local_piece(self.working).detach()
        own = _widened(torch.zeros_like(like)) if self.unreduced is None else self.unreduced
        total = torch.cat([own.flatten(), own.new_full((1,), self.unreduced is not None)])
        self.unreduced, ranks = None, 1
        for group in self.groups:
            dist.all_reduce(total, group=group)
            ranks *= group.size()
        return (total[:-1] / (divisor or ranks)).view(own.shape) if total[-1].item() else None

    def accumulate(self, gradient: Tensor, keeps_low_precision: bool) -> None:
        resting = self.resting
        gradient = gradient.to(
            local_piece(resting).device, next(filter(None, self._grad_dtypes), resting.dtype)
        )
        if keeps_low_precision:
            resting.grad_dtype, gradient = None, gradient.to(self.working.dtype)
        if isinstance(resting, DTensor):
            meta = resting._spec.tensor_meta._replace(dtype=gradient.dtype)  # type: ignore[union-attr]
            gradient = DTensor(
                gradient, resting._spec.shallow_copy_with_tensor_meta(meta), requires_grad=False
            )
        resting.grad = gradient if resting.grad is None else resting.grad + gradient
        for hook in list((resting._post_accumulate_grad_hooks or {}).values()):
            hook(resting)


def _widened(tensor: Tensor) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Unit:
    def __init__(self, weights: list[Weight], device: torch.device) -> None:
        self.weights, self.device = weights, device
        self.reduces = True
        #: HSDP's second reduction, without which a gradient does not reach its parameter.
        self.all_reduces = True
        self.divisor: float | None = None
        self.in_full_precision = False
        self.keeps_low_precision_gradients = False
        self.zeroes_unused_gradients = False
        self.has_run = False
        _units.append(weakref.ref(self))

    def use_working(self) -> None:
        self.has_run = True
        with torch.inference_mode(False), torch.no_grad():
            for weight in self.weights:
                weight.use_working(self.device, self.in_full_precision)

    def use_resting(self) -> None:
        for weight in self.weights:
            weight.use_resting()

    def take_gradients(self) -> bool:
        return any([weight.take_gradient() for weight in self.weights])  # noqa: C419

    def begin_backward(self) -> None:
        self.use_working()

    def finish_backward(self, took_part: set["Unit"]) -> None:
        self.use_resting()
        if self in took_part:
            self.reduce()

    def reduce(self) -> None:
        for weight in self.weights:
            is_due = self.reduces and (self.all_reduces or not weight.is_hsdp)
            if not is_due or not weight.resting.requires_grad:
                continue
            gradient = weight.average(self.divisor)
            if gradient is None and self.zeroes_unused_gradients:
                gradient = torch.zeros_like(local_piece(weight.resting))
            if gradient is not None:
                weight.accumulate(gradient, self.keeps_low_precision_gradients)


def all_units() -> list[Unit]:
    return [unit for reference in _units if (unit := reference()) is not None]


def run_backward(backward: Callable[[], None]) -> None:
    """Recomputation may run any module at any time, so all have their working parameters throughout."""
    units = [unit for unit in all_units() if unit.has_run]
    for unit in units:
        unit.begin_backward()
    backward()
    with torch.no_grad():
        took_part = {unit for unit in units if unit.take_gradients()}
        for unit in units:
            unit.finish_backward(took_part)


def own_modules(module: nn.Module, is_taken: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """`module` and what is below it, short of other units."""
    yield module
    for child in module.children():
        if not is_taken(child):
            yield from own_modules(child, is_taken)


def weights_of(
    modules: Iterable[nn.Module], ignored: Iterable[Tensor], make: Callable[[Any], Weight]
) -> list[Weight]:
    weights: dict[int, Weight] = {}
    skipped = set(map(id, ignored))
    for module in dict.fromkeys(modules):
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in skipped:
                if id(parameter) not in weights:
                    weights[id(parameter)] = make(parameter)
                weights[id(parameter)].slots.append((module, name))
    return list(weights.values())


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf) if f.init}
            return dataclasses.replace(leaf, **map_tensors(change, fields))
        return change(leaf) if isinstance(leaf, Tensor) else leaf

    return tree_map(visit, value)


def cast(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def move(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor if tensor.is_meta else tensor.to(device), value)


def current_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.accelerator.current_device_index())
