"""What both stand-ins are made of: whole parameters, cast for the forward, and averaged by an all-reduce."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from fsdp_conformance.observe.memory import local_piece

#: Every unit, in the order in which they were made, which is the same on all ranks.
_units: list["weakref.ref[Unit]"] = []
#: The dtypes that the script's options ask for. The coarsest sets the tolerance.
dtypes_in_use: set[torch.dtype] = {torch.float32}


class Weight:
    """A parameter. The optimizer sees the `resting` one, and forward and backward the `working` one."""

    def __init__(self, groups: list[dist.ProcessGroup], dtype: torch.dtype | None) -> None:
        self.slots: list[tuple[nn.Module, str]] = []
        self.groups, self.dtype = groups, dtype
        #: For a parameter that tensor parallelism has made a DTensor: its mesh and placements.
        self.inner: tuple[Any, Any] | None = None
        self.resting: Any = None
        self.working: Any = None
        self.unreduced: Tensor | None = None

    def use_working(self, device: torch.device) -> None:
        module, name = self.slots[0]
        if module._parameters[name] is self.working:
            return
        self.resting = module._parameters[name]
        values = local_piece(self.resting).detach().to(device)
        values = values.to(self.dtype) if self.dtype and values.is_floating_point() else values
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
        module, name = self.slots[0]
        if self.working is not None and module._parameters[name] is self.working:
            self.put(self.resting)

    def put(self, parameter: Any) -> None:
        for module, name in self.slots:
            module._parameters[name] = parameter

    def take_gradient(self) -> bool:
        if self.working is None or (gradient := self.working.grad) is None:
            return False
        self.working.grad = None
        gradient = _widened(gradient.to_dense() if gradient.is_sparse else gradient)
        if self.inner:
            gradient = gradient.redistribute(*self.inner).to_local()
        self.unreduced = gradient if self.unreduced is None else self.unreduced + gradient
        return True

    def reduce(self, divisor: float | None) -> None:
        like = local_piece(self.working).detach()
        own = _widened(torch.zeros_like(like)) if self.unreduced is None else self.unreduced
        total = torch.cat([own.flatten(), own.new_full((1,), self.unreduced is not None)])
        self.unreduced, ranks = None, 1
        for group in self.groups:
            dist.all_reduce(total, group=group)
            ranks *= group.size()
        if total[-1].item():
            self._accumulate((total[:-1] / (divisor or ranks)).view(own.shape))

    def _accumulate(self, gradient: Tensor) -> None:
        resting = self.resting
        gradient = gradient.to(local_piece(resting))
        if isinstance(resting, DTensor):
            gradient = DTensor(gradient, resting._spec, requires_grad=False)
        resting.grad = gradient if resting.grad is None else resting.grad + gradient
        for hook in list((resting._post_accumulate_grad_hooks or {}).values()):
            hook(resting)


def _widened(tensor: Tensor) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Unit:
    def __init__(self, weights: list[Weight], device: torch.device) -> None:
        self.weights, self.device = weights, device
        self.reduces = True
        self.divisor: float | None = None
        self._has_run = False
        _units.append(weakref.ref(self))

    def use_working(self, *_: Any) -> None:
        self._has_run = True
        with torch.inference_mode(False), torch.no_grad():
            for weight in self.weights:
                weight.use_working(self.device)

    def use_resting(self, *_: Any) -> None:
        for weight in self.weights:
            weight.use_resting()

    def finish_backward(self) -> None:
        self.use_resting()
        took_part = [weight.take_gradient() for weight in self.weights]
        if any(took_part) and self.reduces:
            for weight in self.weights:
                if weight.resting.requires_grad:
                    weight.reduce(self.divisor)


def all_units() -> list[Unit]:
    return [unit for reference in _units if (unit := reference()) is not None]


def run_backward(backward: Callable[[], None]) -> None:
    """Recomputation may run any module at any time, so all have their working parameters throughout."""
    units = [unit for unit in all_units() if unit._has_run]
    for unit in units:
        unit.use_working()
    backward()
    with torch.no_grad():
        for unit in units:
            unit.finish_backward()


def own_modules(module: nn.Module, is_taken: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """`module` and what is below it, short of other units."""
    yield module
    for child in module.children():
        if not is_taken(child):
            yield from own_modules(child, is_taken)


def weights_of(
    modules: Iterable[nn.Module], ignored: Iterable[Tensor], make: Callable[[nn.Module, Any], Weight]
) -> list[Weight]:
    weights: dict[int, Weight] = {}
    skipped = set(map(id, ignored))
    for module in dict.fromkeys(modules):
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in skipped:
                if id(parameter) not in weights:
                    weights[id(parameter)] = make(module, parameter)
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
