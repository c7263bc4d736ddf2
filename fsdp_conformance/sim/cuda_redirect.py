"""Makes code that is written for CUDA alone run on the device.

Requests for CUDA are translated on their way in. What comes back still says "sim", so code that compares
`tensor.device.type` with "cuda" is not fooled.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.jit._builtins import _find_builtin, _register_builtin

from fsdp_conformance.sim import device_module
from fsdp_conformance.sim.names import BACKEND, DEVICE_TYPE

_FACTORIES = (
    *("arange", "as_tensor", "asarray", "empty", "empty_strided", "eye", "full", "linspace", "logspace"),
    *("normal", "ones", "rand", "randint", "randn", "randperm", "scalar_tensor", "tensor", "zeros"),
    *("tril_indices", "triu_indices", "hann_window", "hamming_window", "sparse_coo_tensor"),
    *("empty_like", "full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like"),
)
_TENSOR_METHODS = ("to", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")
_PLACE_KEYWORDS = ("device", "device_type", "device_id", "map_location", "backend")
#: The first generation with bfloat16. Later ones invite kernels that the device does not have.
_CAPABILITY = (8, 0)
#: Scripts ask for it to know that NCCL can reduce bfloat16.
_NCCL_VERSION = (2, 21, 5)
_CUDA_DEVICE = re.compile(r"cuda(:\d+)?")
_CUDA_BACKEND = re.compile(r"(cpu:gloo,)?(cuda:)?nccl(,cpu:gloo)?")
_chosen_devices: set[int] = set()


@functools.cache
def apply() -> None:
    # Importing it inspects torch's functions, and would find the stand-ins.
    import torch._dynamo
    import torch.cuda.nccl
    import torch.utils._device

    # So does this, which remembers the functions that `with torch.device(...)` applies to.
    torch.utils._device._device_constructors()
    _redirect_device_module()
    _redirect_tensors()
    _redirect_autocast()
    _redirect_distributed()
    _redirect_accelerator_for_accelerate()
    _allow_attention_on_dtensors()
    # transformers would ask the model hub for compiled kernels, and refuses a device that has none.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")


def _translate(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device(DEVICE_TYPE, value.index)
    if isinstance(value, str) and (_CUDA_DEVICE.fullmatch(value) or _CUDA_BACKEND.fullmatch(value)):
        return value.replace("cuda", DEVICE_TYPE).replace("nccl", BACKEND)
    return value


def _translating(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        kwargs.update({key: _translate(kwargs[key]) for key in _PLACE_KEYWORDS if key in kwargs})
        return function(*map(_translate, args), **kwargs)

    return translated


def translate_arguments_of(owner: Any, *names: str) -> None:
    for name in names:
        original = getattr(owner, name)
        setattr(owner, name, stand_in := _translating(original))
        if operator := _find_builtin(original):  # TorchScript knows its operators by identity.
            _register_builtin(stand_in, operator)


def _replace(owner: Any, **stand_ins: Any) -> None:
    for name, stand_in in stand_ins.items():
        setattr(owner, name, stand_in)


def _redirect_device_module() -> None:
    class Stream(device_module.Stream):
        __new__ = staticmethod(_translating(device_module.Stream.__new__))

    class device(device_module.device):
        __init__ = _translating(device_module.device.__init__)

    for name, member in vars(device_module).items():
        if getattr(member, "__module__", None) == device_module.__name__ and hasattr(torch.cuda, name):
            setattr(torch.cuda, name, _translating(member) if inspect.isfunction(member) else member)
    _replace(torch.cuda, Stream=Stream, device=device)
    _replace(torch.cuda, is_available=_is_available_outside_torch, set_device=_set_device)
    _replace(torch.cuda, get_device_capability=lambda device=None: _CAPABILITY)
    _replace(torch.cuda, get_device_properties=_device_properties, memory_summary=lambda *_, **__: "")
    _replace(torch.cuda, set_per_process_memory_fraction=_do_nothing, ipc_collect=_do_nothing)
    _replace(torch.cuda, reset_max_memory_allocated=torch.cuda.reset_peak_memory_stats)
    _replace(torch.cuda.nccl, version=lambda: _NCCL_VERSION)
    _replace(torch.cuda.nvtx, range_push=_do_nothing, range_pop=_do_nothing, mark=_do_nothing)


def _device_properties(device: Any = None) -> SimpleNamespace:
    own = device_module.get_device_properties(_translate(device))
    return SimpleNamespace(**vars(own), major=_CAPABILITY[0], minor=_CAPABILITY[1], multi_processor_count=1)


def _is_available_outside_torch() -> bool:
    """PyTorch's own code serves any accelerator, and would take CUDA's path with the device's tensors."""
    return not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    """There is no profiler to tell."""


def _move_to_device(
    tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any
) -> Any:
    return tensor.to(DEVICE_TYPE if device is None else device, non_blocking=non_blocking, **kwargs)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return torch._C.Generator(_translate(device))


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """Stays a class, for annotations and `isinstance`."""


def _redirect_tensors() -> None:
    translate_arguments_of(torch, *_FACTORIES, "load", "set_default_device")
    translate_arguments_of(torch.Tensor, *_TENSOR_METHODS)
    translate_arguments_of(torch.utils._device.DeviceContext, "__init__")
    _replace(torch, Generator=_Generator)
    # Module.cuda and Module.to call these for each tensor.
    _replace(
        torch.Tensor, cuda=_move_to_device, is_cuda=property(lambda self: self.device.type == DEVICE_TYPE)
    )


def _redirect_autocast() -> None:
    translate_arguments_of(torch.autocast, "__init__")
    translate_arguments_of(torch.amp, "custom_fwd", "custom_bwd")
    translate_arguments_of(torch, "get_autocast_dtype")
    _replace(torch, get_autocast_gpu_dtype=functools.partial(torch.get_autocast_dtype, DEVICE_TYPE))

    # For these two, giving no device means CUDA.
    is_enabled, create_scaler = torch.is_autocast_enabled, torch.amp.GradScaler.__init__

    def is_autocast_enabled(device_type: str = "cuda") -> bool:
        return is_enabled(_translate(device_type))

    def create_grad_scaler(scaler: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        create_scaler(scaler, _translate(device), *args, **kwargs)

    _replace(torch, is_autocast_enabled=is_autocast_enabled)
    _replace(torch.amp.GradScaler, __init__=create_grad_scaler)
    # Libraries' own scalers ask this, and would turn themselves off.
    _replace(importlib.import_module("torch.cuda.amp.common"), amp_definitely_not_available=lambda: False)


def _is_initialized() -> bool:
    """A mesh selects the device by `LOCAL_RANK` if CUDA is still untouched, and scripts rely on that."""
    is_for_mesh = sys._getframe(1).f_globals is vars(device_mesh)
    is_chosen = bool(_chosen_devices) or device_module.current_device() != 0
    return is_chosen or not is_for_mesh or "TORCHELASTIC_RUN_ID" not in os.environ


def _set_device(device: Any) -> None:
    device_module.set_device(_translate(device))
    _chosen_devices.add(device_module.current_device())


def _redirect_distributed() -> None:
    initialise = dist.init_process_group

    @functools.wraps(initialise)
    def without_bound_device(*args: Any, device_id: Any = None, **kwargs: Any) -> None:
        """With one, PyTorch makes later groups by splitting this one, which only NCCL can do."""
        initialise(*args, **kwargs)

    _replace(dist, init_process_group=without_bound_device)
    translate_arguments_of(dist, "init_process_group", "new_group", "init_device_mesh")
    translate_arguments_of(device_mesh, "init_device_mesh")
    translate_arguments_of(device_mesh.DeviceMesh, "__init__")
    _replace(device_module, is_initialized=_is_initialized)
    translate_arguments_of(dist, "get_default_backend_for_device", "is_backend_available")
    _replace(dist, is_nccl_available=_is_available_outside_torch)
    translate_arguments_of(
        importlib.import_module("torch.distributed.fsdp").FullyShardedDataParallel, "__init__"
    )


def _redirect_accelerator_for_accelerate() -> None:
    """On an accelerator that it does not know, Accelerate runs as one process, and says nothing."""
    current = torch.accelerator.current_accelerator

    @functools.wraps(current)
    def current_accelerator(*args: Any, **kwargs: Any) -> torch.device | None:
        is_for_accelerate = sys._getframe(1).f_globals.get("__name__", "").startswith("accelerate.")
        return torch.device("cuda") if is_for_accelerate else current(*args, **kwargs)

    _replace(torch.accelerator, current_accelerator=current_accelerator)


def _allow_attention_on_dtensors() -> None:
    """CUDA has fused kernels for it. The device's decomposition adds a plain mask, which DTensor refuses."""
    attend = torch.nn.functional.scaled_dot_product_attention

    @functools.wraps(attend)
    def attention(*args: Any, **kwargs: Any) -> torch.Tensor:
        is_distributed = any(isinstance(each, DTensor) for each in (*args, *kwargs.values()))
        with implicit_replication() if is_distributed else nullcontext():
            return attend(*args, **kwargs)

    _replace(torch.nn.functional, scaled_dot_product_attention=attention)
    if operator := _find_builtin(attend):
        _register_builtin(attention, operator)
