"""`torch.device("cuda")` makes a sim device, which then calls itself "cuda".

So there is one kind of device object, and devices compare and hash as they do on a GPU.
"""

import functools
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from fsdp_conformance.imports.patching import when_imported
from fsdp_conformance.sim import device_module
from fsdp_conformance.sim.cuda_redirect.native_types import set_attributes, translate_constructor_of
from fsdp_conformance.sim.cuda_redirect.translation import (
    answering,
    is_told_the_truth,
    never_traced,
    replace,
    translate,
)
from fsdp_conformance.sim.names import DEVICE_TYPE


class _CudaType(str):
    """It is "cuda", and also equals the true name, which adapters know and PyTorch's objects hold."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in ("cuda", DEVICE_TYPE)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, ("cuda",)


CUDA = _CudaType("cuda")


def redirect() -> None:
    for native in (torch.device, torch.Generator, torch.Stream, torch.Event):
        translate_constructor_of(native)
    set_attributes(
        torch.device,
        type=_type_property(vars(torch.device)["type"]),
        __str__=_renaming(torch.device.__str__),
        __repr__=_renaming(torch.device.__repr__),
    )
    replace(DeviceMesh, device_type=_type_property(vars(DeviceMesh)["device_type"]))
    available = torch._utils._get_available_device_type
    replace(torch._utils, _get_available_device_type=answering(available, CUDA))
    _redirect_module_lookup()
    _allow_writing_the_type()


def _allow_writing_the_type() -> None:
    """These go by a value's exact class, and would refuse a configuration that holds a device's type."""

    def adjust_yaml(module: Any) -> None:
        for representer in (module.SafeRepresenter, module.Representer):
            representer.add_representer(_CudaType, lambda dumper, name: dumper.represent_str(str(name)))

    def adjust_omegaconf(module: Any) -> None:
        module.BUILTIN_VALUE_TYPES = (*getattr(module, "BUILTIN_VALUE_TYPES", ()), _CudaType)

    torch.serialization.add_safe_globals([str])
    when_imported("yaml.representer", adjust_yaml)
    when_imported("omegaconf._utils", adjust_omegaconf)


def _type_property(original: Any) -> property:
    @never_traced
    def device_type(owner: Any) -> str:
        name: str = original.__get__(owner)
        return CUDA if name == DEVICE_TYPE and not is_told_the_truth() else name

    return property(device_type)


def _renaming(original: Any) -> Any:
    @never_traced
    def describe(device: torch.device) -> str:
        text: str = original(device)
        return text if is_told_the_truth() else text.replace(DEVICE_TYPE, "cuda")

    return describe


def _redirect_module_lookup() -> None:
    look_up = torch.get_device_module

    @functools.wraps(look_up)
    def get_device_module(device: Any = None) -> Any:
        module = look_up(translate(device))
        return torch.cuda if module is device_module and not is_told_the_truth() else module

    replace(torch, get_device_module=get_device_module)
