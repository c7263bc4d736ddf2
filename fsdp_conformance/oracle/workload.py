"""A model with what it takes to train it: inputs, a loss and a hint about units."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.imports.user_code import find_attribute, import_source, split_target
from fsdp_conformance.spec.errors import SetupError

#: Draws one batch on the CPU: a tensor, a tuple of arguments or a dict of keyword arguments.
Inputs = Callable[[torch.Generator], Any]
#: Maps the output and a number that differs for each batch to a scalar.
Loss = Callable[[Any, float], Tensor]

#: Threaded ranks share one generator.
SEEDING = threading.Lock()


def named_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor inside nested containers, with its path."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from named_tensors(getattr(value, field.name), f"{path}.{field.name}")


def regression_loss(output: Any, phase: float) -> Tensor:
    """Squared distance of every floating-point output from a target that changes with each batch."""
    terms: list[Tensor] = []
    for _, found in named_tensors(output):
        tensor = torch.view_as_real(found.resolve_conj()) if found.is_complex() else found
        if tensor.is_floating_point() and tensor.numel():
            wide = tensor if tensor.dtype == torch.float64 else tensor.float()
            # Made on the device: a copy from the host would synchronise, and hide races.
            steps = torch.arange(tensor.numel(), device=tensor.device, dtype=torch.float32)
            target = steps.mul_(2.4).add_(phase + len(terms)).sin_().view(tensor.shape)
            # This scale keeps the gradient's norm above 1 and training stable, at any size.
            terms.append((wide - 2 * target - 1).square().sum() / tensor.numel() ** 0.75)
    return sum(terms[1:], terms[0])


@dataclass(frozen=True)
class Workload:
    """What a `--fsdp-model` factory returns."""

    #: The unsharded model, on the CPU.
    model: nn.Module
    #: Draws one batch from the given generator: a tensor, a tuple of arguments or a dict of keywords.
    inputs: Inputs
    #: Names of the submodules to shard separately. By default, the members of each `ModuleList`.
    units: Sequence[str] | None = None
    #: Maps the output and a number that differs for each batch to a scalar.
    loss: Loss = regression_loss

    def unit_names(self) -> tuple[str, ...]:
        if self.units is not None:
            return tuple(self.units)
        lists = [(name, m) for name, m in self.model.named_modules() if isinstance(m, nn.ModuleList)]
        members = [(f"{name}.{key}", child) for name, found in lists for key, child in found.named_children()]
        return tuple(name for name, m in members if is_callable(m) and next(m.parameters(), None) is not None)


class Model(nn.Module):
    """A module that describes its own workload. It sets `inputs`, and may set `units` and `loss`."""

    inputs: Inputs
    units: Sequence[str] | None = None
    loss: Loss = staticmethod(regression_loss)


ModelFactory = Callable[[], Model | Workload]


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def build(factory: ModelFactory, seed: int, *, meta: bool = False) -> Workload:
    """The same model on every rank."""
    with SEEDING:
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
        if meta:
            with torch.device("meta"):
                built = factory()
        else:
            built = factory()
        torch.set_rng_state(state)
    return as_workload(built)


def as_workload(built: object) -> Workload:
    if isinstance(built, Model):
        return Workload(built, built.inputs, built.units, built.loss)
    if not isinstance(built, Workload):
        raise SetupError(
            f"The model factory returned {type(built).__name__}. "
            "Return fsdp_conformance.Workload(model, inputs=lambda generator: one batch)."
        )
    return built


def load_model_factory(target: str) -> ModelFactory:
    source, attribute = split_target(target.strip())
    if not attribute:
        raise SetupError(f"--fsdp-model {target}: name the function too, as in {target}:make_model.")
    factory = find_attribute(import_source(source), attribute)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise SetupError(f"--fsdp-model {target}: name a function that returns a fsdp_conformance.Workload.")
    return factory


def floats(*shape: int) -> Inputs:
    """Inputs of this shape from the standard normal distribution."""
    return lambda generator: torch.randn(shape, generator=generator)


def tokens(vocabulary: int, *shape: int) -> Inputs:
    """Inputs of this shape that are token ids below `vocabulary`."""
    return lambda generator: torch.randint(vocabulary, shape, generator=generator)
