"""`torch.cuda`'s devices, streams and generators, and what PyTorch says about its build."""

import contextlib
import inspect
import os
import sys
import uuid
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.distributed import device_mesh

from fsdp_conformance.sim import device_module
from fsdp_conformance.sim.cuda_redirect.translation import (
    answering,
    do_nothing,
    is_told_the_truth,
    replace,
    replace_in_cuda,
    translate,
    translate_arguments_of,
    translating,
)
from fsdp_conformance.sim.names import DEVICE_COUNT, DEVICE_TYPE

#: The first generation with bfloat16. Later ones invite kernels that the device does not have.
_CAPABILITY = (8, 0)
_CUDA_VERSION = "12.6"
_CUDNN_VERSION = 91002
#: Scripts ask for it to know that NCCL can reduce bfloat16.
_NCCL_VERSION = (2, 21, 5)
#: An A100's, which has that capability. Libraries size their work by them.
_HARDWARE = {
    "multi_processor_count": 108,
    "max_threads_per_multi_processor": 2048,
    "max_threads_per_block": 1024,
    "regs_per_multiprocessor": 65536,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 163 << 10,
    "shared_memory_per_multiprocessor": 164 << 10,
    "L2_cache_size": 40 << 20,
    "warp_size": 32,
    "is_integrated": 0,
    "is_multi_gpu_board": 0,
}
_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
)
_SYNC_DEBUG_MODES = ("default", "warn", "error")

_chosen_devices: set[int] = set()
_sync_debug_mode = 0
_open_ranges: list[str] = []


def redirect() -> None:
    _share_device_module()
    _describe_build()
    _describe_devices()
    _silence_profilers()
    replace_in_cuda(torch.cuda, set_device=_set_device, ipc_collect=do_nothing)
    replace_in_cuda(torch.cuda, set_sync_debug_mode=_set_sync_debug_mode)
    replace_in_cuda(torch.cuda, get_sync_debug_mode=lambda: _sync_debug_mode)
    replace(torch.cuda, default_generators=tuple(map(device_module._generator, range(DEVICE_COUNT))))
    replace(device_module, is_initialized=_is_initialized)
    translate_arguments_of(torch.random, "fork_rng")


def _share_device_module() -> None:
    class device_of(device_module.device):
        def __init__(self, obj: Any) -> None:
            super().__init__(obj.device if obj.device.type == DEVICE_TYPE else None)

    for name, member in vars(device_module).items():
        if getattr(member, "__module__", None) == device_module.__name__:
            replace_in_cuda(
                torch.cuda, **{name: translating(member) if inspect.isfunction(member) else member}
            )
    replace_in_cuda(torch.cuda, device_of=device_of)
    # Libraries use it to tell streams apart. As on CUDA, the default stream's is 0.
    replace(device_module.Stream, cuda_stream=property(lambda stream: stream.stream_id))
    index_of = torch.cuda._utils._get_device_index

    def device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
        device = torch.device(device) if isinstance(device, str) else translate(device)
        if device is None or (isinstance(device, torch.device) and device.type == DEVICE_TYPE):
            return device_module._index(device)
        return index_of(device, optional, allow_cpu)

    replace_in_cuda(torch.cuda, _get_device_index=device_index)


class _Version(ModuleType):
    @property
    def cuda(self) -> str | None:
        built_with: str | None = vars(self)["cuda"]
        return built_with if is_told_the_truth() else built_with or _CUDA_VERSION

    @cuda.setter
    def cuda(self, version: str | None) -> None:
        vars(self)["cuda"] = version


def _describe_build() -> None:
    torch.version.__class__ = _Version
    cuda, nccl = torch.backends.cuda, torch.cuda.nccl
    cudnn = vars(torch.backends.cudnn)["m"]  # the module behind PyTorch's wrapper
    replace_in_cuda(torch.cuda, is_available=answering(lambda: False, True))
    replace(torch.cuda, has_half=True, is_tf32_supported=lambda: True)
    replace(cuda, is_built=answering(cuda.is_built, True))
    replace(cudnn, is_available=answering(cudnn.is_available, True))
    replace(cudnn, version=answering(cudnn.version, _CUDNN_VERSION))
    replace(cudnn, is_acceptable=_suits_cudnn)
    replace(nccl, version=lambda: _NCCL_VERSION, is_available=answering(lambda tensors: False, True))
    architecture = "{}{}".format(*_CAPABILITY)
    replace(torch.cuda, get_arch_list=lambda: [f"sm_{architecture}"])


def _suits_cudnn(tensor: torch.Tensor) -> bool:
    is_float = tensor.dtype in (torch.float16, torch.float32, torch.float64)
    return not is_told_the_truth() and torch.backends.cudnn.enabled and tensor.is_cuda and is_float


def _describe_devices() -> None:
    replace_in_cuda(torch.cuda, get_device_properties=_properties, can_device_access_peer=_are_peers)
    replace_in_cuda(torch.cuda, get_device_capability=lambda device=None: _CAPABILITY)
    replace(
        torch.accelerator, get_device_capability=lambda device=None, /: {"supported_dtypes": set(_DTYPES)}
    )
    # These would ask the driver of a real GPU, where the machine has one.
    replace_in_cuda(
        torch.cuda.green_contexts,
        get_num_locality_domains=lambda device_id=None: 1,
        is_localization_supported=lambda device_id=None: False,
    )


def _existing_index(device: Any) -> int:
    index = device_module._index(translate(device))
    if index >= device_module.device_count():
        raise AssertionError("Invalid device id")  # as CUDA's functions do
    return index


def _properties(device: Any = None) -> SimpleNamespace:
    index = _existing_index(device)
    own = vars(device_module.get_device_properties(index))
    identity = {"uuid": uuid.UUID(int=index), "pci_domain_id": 0, "pci_bus_id": index, "pci_device_id": 0}
    major, minor = _CAPABILITY
    return SimpleNamespace(**own, **_HARDWARE, **identity, major=major, minor=minor, gcnArchName=own["name"])


def _are_peers(device: Any, peer_device: Any) -> bool:
    return _existing_index(device) != _existing_index(peer_device)


def _silence_profilers() -> None:
    nvtx = torch.cuda.nvtx
    replace(nvtx, range_push=_push_range, range_pop=_pop_range, mark=do_nothing)
    replace(nvtx, range_start=lambda msg: hash(msg), range_end=do_nothing)
    replace(torch.cuda.profiler, start=do_nothing, stop=do_nothing)
    replace(torch.autograd.profiler.emit_nvtx, __enter__=contextlib.AbstractContextManager.__enter__)
    replace(torch.autograd.profiler.emit_nvtx, __exit__=do_nothing)
    replace_in_cuda(torch.cuda, cudart=_Runtime, check_error=_check_error)


def _push_range(msg: str) -> int:
    _open_ranges.append(msg)
    return len(_open_ranges) - 1


def _pop_range() -> int:
    del _open_ranges[-1:]
    return len(_open_ranges)


class _Runtime:
    """Scripts start and stop Nsight through `torch.cuda.cudart()`."""

    def cudaProfilerStart(self) -> int:
        return 0

    cudaProfilerStop = cudaProfilerStart

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"torch.cuda.cudart().{name} is not available on sim: there is no CUDA driver.")


def _check_error(res: int) -> None:
    if res:
        raise RuntimeError(f"CUDA error {res}")


def _set_sync_debug_mode(debug_mode: int | str) -> None:
    global _sync_debug_mode
    if debug_mode not in (*_SYNC_DEBUG_MODES, *range(len(_SYNC_DEBUG_MODES))):
        raise RuntimeError(f"invalid value of debug_mode, expected one of {_SYNC_DEBUG_MODES} or its index")
    _sync_debug_mode = _SYNC_DEBUG_MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode


def _is_initialized() -> bool:
    """A mesh selects the device by `LOCAL_RANK` if CUDA is still untouched, and scripts rely on that."""
    is_for_mesh = sys._getframe(1).f_globals is vars(device_mesh)
    is_chosen = bool(_chosen_devices) or device_module.current_device() != 0
    return is_chosen or not is_for_mesh or "TORCHELASTIC_RUN_ID" not in os.environ


def _set_device(device: Any) -> None:
    device_module.set_device(translate(device))
    _chosen_devices.add(device_module.current_device())
