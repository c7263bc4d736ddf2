"""Tells `torch.distributed` which backends take the device's tensors."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fsdp_conformance.sim.collectives import end_of_group_stream
from fsdp_conformance.sim.names import BACKEND, DEVICE_TYPE

_BACKENDS_FOR_ANY_DEVICE = ("gloo", "fake", "threaded")
#: By process, since a fork has none of the threads.
_gloo_devices: dict[int, list[Any]] = {}


class _Capabilities(dict[str, list[str]]):
    """PyTorch's test backends declare their devices when they are imported, which may be later."""

    def __setitem__(self, backend: str, devices: list[str]) -> None:
        if backend in _BACKENDS_FOR_ANY_DEVICE and DEVICE_TYPE not in devices:
            devices = [*devices, DEVICE_TYPE]
        super().__setitem__(backend, devices)


def register() -> None:
    capabilities = _Capabilities()
    for backend, devices in dist.Backend.backend_capability.items():
        capabilities[backend] = devices
    dist.Backend.backend_capability = capabilities
    # A group has no backend for a device that is not listed here, so it rejects CPU tensors, as NCCL's do.
    dist.Backend.register_backend(BACKEND, _create_backend, devices=[DEVICE_TYPE])
    _make_default_in_its_groups()
    _allow_coalescing()


def _create_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Each of gloo's devices has a thread that wakes 100 times a second, so all groups share the first's."""
    gloo: Any = dist.ProcessGroupGloo
    if (devices := _gloo_devices.get(os.getpid())) is None:
        backend = gloo(store, rank, size, timeout=timeout)
        _gloo_devices[os.getpid()] = backend.options._devices
        return backend
    options = gloo._Options()
    options._devices, options._timeout = devices, timeout
    return gloo(store, rank, size, options)


def _make_default_in_its_groups() -> None:
    """PyTorch does this for NCCL by name. Otherwise a group's default may be a backend that it lacks."""
    group_type: Any = dist.ProcessGroup
    register_backend = group_type._register_backend

    def register_as_default(group: Any, device: torch.device, backend_type: Any, backend: Any = None) -> None:
        register_backend(group, device, backend_type, backend)
        if device.type == DEVICE_TYPE:
            group._set_default_backend(backend_type)

    group_type._register_backend = register_as_default


def _allow_coalescing() -> None:
    """Gloo cannot batch collectives, so on the device they are launched one by one."""
    group_type: Any = dist.ProcessGroup
    start, end = group_type._start_coalescing, group_type._end_coalescing

    def start_coalescing(group: dist.ProcessGroup, device: torch.device) -> None:
        if torch.device(device).type != DEVICE_TYPE:
            start(group, device)

    def end_coalescing(group: dist.ProcessGroup, device: torch.device) -> dist.Work:
        return end_of_group_stream(group) if torch.device(device).type == DEVICE_TYPE else end(group, device)

    group_type._start_coalescing, group_type._end_coalescing = start_coalescing, end_coalescing
