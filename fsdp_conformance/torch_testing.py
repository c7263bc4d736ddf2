"""The names that tests written for PyTorch's own bases import from `torch.testing._internal`."""

import itertools
import unittest
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

import torch

from fsdp_conformance.authoring.bases import FSDPTest, FSDPTestMultiThread
from fsdp_conformance.authoring.marks import needs_devices

__all__ = [
    "FSDPTest",
    "FSDPTestContinuous",
    "FSDPTestMultiThread",
    "get_devtype",
    "instantiate_parametrized_tests",
    "parametrize",
    "require_n_gpus_for_nccl_backend",
    "run_tests",
    "skip_but_pass_in_sandcastle_if",
    "skip_if_lt_x_gpu",
    "skip_if_no_gpu",
    "skip_if_rocm_multiprocess",
    "subtest",
]

T = TypeVar("T")
_AXES = "_fsdp_parametrize"

run_tests = unittest.main
skip_if_lt_x_gpu = needs_devices
skip_if_no_gpu = needs_devices(1)
skip_but_pass_in_sandcastle_if = unittest.skipIf
skip_if_rocm_multiprocess = unittest.skipIf(torch.version.hip is not None, "not for ROCm")


class FSDPTestContinuous(FSDPTest):
    """Ranks stay alive from one test to the next under every base."""


def require_n_gpus_for_nccl_backend(count: int, backend: str) -> Callable[[T], T]:
    return needs_devices(count if backend == "nccl" else 0)


def get_devtype() -> torch.device:
    """The type of the run's device. That is known on a rank, also while it imports the test's module."""
    return torch.device(
        (torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")).type
    )


@dataclass(frozen=True)
class subtest:
    """A value for `parametrize`, with a name or decorators of its own."""

    arg_values: Any
    name: str | None = None
    decorators: Sequence[Callable[[Any], Any]] = ()


def parametrize(
    arg_str: str, arg_values: Iterable[Any], name_fn: Callable[..., str] | None = None
) -> Callable[[T], T]:
    """Takes effect through `instantiate_parametrized_tests`."""
    names = [name.strip() for name in arg_str.split(",") if name.strip()]
    axis = []
    for index, given in enumerate(arg_values):
        value = given if isinstance(given, subtest) else subtest(given)
        arguments = dict(zip(names, value.arg_values if len(names) > 1 else [value.arg_values], strict=True))
        label = value.name or (
            name_fn(*arguments.values())
            if name_fn
            else "_".join(_label(n, v, index) for n, v in arguments.items())
        )
        axis.append((label, arguments, value.decorators))
    if not axis:
        raise ValueError(
            f"parametrize({arg_str!r}) has no values, so the test would never run. Give it some."
        )

    def decorate(method: T) -> T:
        setattr(method, _AXES, [axis, *getattr(method, _AXES, [])])
        return method

    return decorate


def _label(name: str, value: object, index: int) -> str:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    is_short = value is None or isinstance(value, (int, float, str))
    return f"{name}_{value}".replace(".", "_") if is_short else f"{name}{index}"


def instantiate_parametrized_tests(test_class: type[T]) -> type[T]:
    for name, method in list(vars(test_class).items()):
        if hasattr(method, _AXES):
            delattr(test_class, name)
            for cell in itertools.product(*getattr(method, _AXES)):
                labels, arguments, decorators = zip(*cell, strict=True)
                test = _bound(method, {key: value for part in arguments for key, value in part.items()})
                for decorator in itertools.chain(*decorators):
                    test = decorator(test)
                setattr(test_class, "_".join([name, *labels]), test)
    return test_class


def _bound(method: Any, arguments: dict[str, Any]) -> Any:
    @wraps(method)
    def test(self: Any) -> Any:
        return method(self, **arguments)

    delattr(test, _AXES)
    return test
