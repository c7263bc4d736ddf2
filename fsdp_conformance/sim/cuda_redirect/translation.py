"""Turns CUDA's names into the device's, and puts stand-ins in the place of PyTorch's functions."""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin

from fsdp_conformance.sim.names import DEVICE_TYPE

_PLACE_KEYWORDS = ("device", "device_type", "device_id", "type")
_CUDA_DEVICE = re.compile(r"cuda(:\d+)?")
#: bitsandbytes has plain PyTorch kernels for any device, and loads its native ones if it sees CUDA.
_TOLD_THE_TRUTH = frozenset({"torch", "fsdp_conformance", "bitsandbytes"})
#: They define the names of `torch.cuda`, or hold copies of them.
_CUDA_MODULES = tuple(
    importlib.import_module(f"torch.cuda{suffix}")
    for suffix in (
        "",
        ".memory",
        ".random",
        ".streams",
        ".graphs",
        ".profiler",
        ".nccl",
        ".sparse",
        "._utils",
    )
)


def is_told_the_truth() -> bool:
    """Whether the calling function was called by the harness, or by PyTorch and its like.

    PyTorch's own code serves any accelerator. On CUDA's path it would call native code that is not there.
    """
    frame = sys._getframe(1).f_back
    return frame is None or str(frame.f_globals.get("__name__")).partition(".")[0] in _TOLD_THE_TRUTH


def never_traced(function: Any) -> Any:
    """Dynamo would compile a stand-in that native code calls as a frame of its own, with another caller."""
    from torch._dynamo.eval_frame import skip_code

    for each in (function, is_told_the_truth, translate):
        skip_code(each.__code__)
    return function


def answering(original: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    """A function that gives `answer`, except to those who are told the truth."""

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if is_told_the_truth() else answer

    return stand_in


def translate(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("cuda", DEVICE_TYPE) if _CUDA_DEVICE.fullmatch(value) else value
    # Made before the redirect, or by native code.
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device(DEVICE_TYPE, value.index)
    return value


def translating(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        kwargs.update({key: translate(kwargs[key]) for key in _PLACE_KEYWORDS if key in kwargs})
        return function(*map(translate, args), **kwargs)

    return translated


def translate_arguments_of(owner: Any, *names: str) -> None:
    replace(owner, **{name: translating(getattr(owner, name)) for name in names})


def replace(owner: Any, **stand_ins: Any) -> None:
    for name, stand_in in stand_ins.items():
        if operator := _find_builtin(getattr(owner, name, None)):  # TorchScript knows them by identity.
            _register_builtin(stand_in, operator)
        setattr(owner, name, stand_in)


def replace_in_cuda(owner: Any, **stand_ins: Any) -> None:
    """Also replaces the copies in `torch.cuda` and its submodules. Skips names that this release lacks."""
    for name, stand_in in stand_ins.items():
        if (original := vars(owner).get(name)) is not None:
            for module in (owner, *_CUDA_MODULES):
                if vars(module).get(name) is original:
                    setattr(module, name, stand_in)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """For hints to a profiler, a cache or a driver, none of which the device has."""
