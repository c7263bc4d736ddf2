"""Autocast and loss scaling for CUDA apply to the device."""

import functools
from typing import Any

import torch

from fsdp_conformance.sim.cuda_redirect.translation import replace, translate, translate_arguments_of
from fsdp_conformance.sim.names import DEVICE_TYPE


def redirect() -> None:
    translate_arguments_of(torch.autocast, "__init__")
    for home in (torch.amp, torch.amp.autocast_mode):
        translate_arguments_of(home, "custom_fwd", "custom_bwd", "is_autocast_available")
    translate_arguments_of(torch, "get_autocast_dtype", "set_autocast_dtype")
    replace(torch, get_autocast_gpu_dtype=functools.partial(torch.get_autocast_dtype, DEVICE_TYPE))
    replace(torch, set_autocast_gpu_dtype=functools.partial(torch.set_autocast_dtype, DEVICE_TYPE))
    _default_to_the_device()
    # Libraries' own scalers ask this, and would turn themselves off.
    for home in (torch.cuda.amp, torch.cuda.amp.common):
        replace(home, amp_definitely_not_available=lambda: False)


def _default_to_the_device() -> None:
    """For these, giving no device means CUDA."""
    is_enabled, set_enabled = torch.is_autocast_enabled, torch.set_autocast_enabled
    create_scaler = torch.amp.GradScaler.__init__

    def is_autocast_enabled(device_type: str = "cuda") -> bool:
        return is_enabled(translate(device_type))

    def set_autocast_enabled(device_type: Any = "cuda", enabled: Any = None) -> None:
        if enabled is None:
            device_type, enabled = "cuda", device_type
        set_enabled(translate(device_type), enabled)

    def create_grad_scaler(scaler: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        create_scaler(scaler, translate(device), *args, **kwargs)

    replace(torch, is_autocast_enabled=is_autocast_enabled, set_autocast_enabled=set_autocast_enabled)
    replace(torch.amp.GradScaler, __init__=create_grad_scaler)
