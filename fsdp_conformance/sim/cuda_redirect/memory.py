"""`torch.cuda.memory`, beyond the statistics that the device module has under the same names."""

import contextlib
import os
import pickle
import warnings
from typing import Any

import torch

from fsdp_conformance.sim import device_module
from fsdp_conformance.sim.cuda_redirect.translation import do_nothing, replace_in_cuda, translate

_fractions: dict[int, float] = {}


def redirect() -> None:
    replace_in_cuda(
        torch.cuda.memory,
        memory_stats_as_nested_dict=_nested_statistics,
        memory_summary=lambda device=None, abbreviated=False: device_module.memory_summary(_index(device)),
        memory_cached=torch.cuda.memory_reserved,
        max_memory_cached=torch.cuda.max_memory_reserved,
        reset_max_memory_allocated=torch.cuda.reset_peak_memory_stats,
        reset_max_memory_cached=torch.cuda.reset_peak_memory_stats,
        set_per_process_memory_fraction=_set_fraction,
        get_per_process_memory_fraction=lambda device=None: _fractions.get(_index(device), 1.0),
        get_allocator_backend=lambda: "native",
        list_gpu_processes=_processes,
        memory_snapshot=_segments,
        _snapshot=_snapshot,
        _dump_snapshot=_dump_snapshot,
        _record_memory_history=_record_history,
        _set_allocator_settings=do_nothing,
        caching_allocator_enable=do_nothing,
        caching_allocator_disabled=contextlib.nullcontext,
    )
    replace_in_cuda(torch.cuda, device_memory_used=torch.cuda.memory_reserved)
    # Private, but scripts call them: there are no workspaces, and memory never runs out.
    vars(torch._C).update(
        _cuda_clearCublasWorkspaces=do_nothing, _cuda_attach_out_of_memory_observer=do_nothing
    )


def _index(device: Any) -> int:
    return device_module._index(translate(device))


def _nested_statistics(device: Any = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in device_module.memory_stats(_index(device)).items():
        *path, name = key.split(".")
        level = nested
        for part in path:
            level = level.setdefault(part, {})
        level[name] = value
    return nested


def _processes(device: Any = None) -> str:
    index = _index(device)
    return f"GPU:{index}\nprocess {os.getpid()} uses {device_module.memory_reserved(index) / 2**20:.3f} MB"


def _set_fraction(fraction: float, device: Any = None) -> None:
    """It is remembered, but the device never runs out of memory."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _fractions[_index(device)] = fraction


def _record_history(enabled: Any = "all", *args: Any, **kwargs: Any) -> None:
    if enabled:
        warnings.warn("sim keeps no memory history: a snapshot has only the live bytes.", stacklevel=2)


def _segments(*args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """The device has no segments, so each device's live bytes are given as one."""
    sizes = map(device_module.memory_allocated, range(device_module.device_count()))
    return [_segment(index, size) for index, size in enumerate(sizes) if size]


def _segment(index: int, size: int) -> dict[str, Any]:
    block = {"address": 0, "size": size, "requested_size": size, "state": "active_allocated", "frames": []}
    sizes = dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size)
    place = {"device": index, "address": 0, "stream": 0, "segment_type": "large", "segment_pool_id": (0, 0)}
    return {**place, **sizes, "is_expandable": False, "frames": [], "blocks": [block]}


def _snapshot(*args: Any, **kwargs: Any) -> dict[str, Any]:
    return {"segments": _segments(), "device_traces": [[] for _ in range(device_module.device_count())]}


def _dump_snapshot(filename: str = "dump_snapshot.pickle", *args: Any, **kwargs: Any) -> None:
    with open(filename, "wb") as file:
        pickle.dump(_snapshot(), file)
