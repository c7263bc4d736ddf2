"""The process-wide state that one case could leave changed for the next."""

import os
import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules import module as nn_module

#: Engines leave their process groups behind, and each keeps threads, sockets or a communicator's memory.
_MOST_GROUPS = 32


class GlobalState:
    """A snapshot. Folder, environment and warning filters can be put back; PyTorch's modes cannot."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._folder = os.getcwd()
        self._filters = list(warnings.filters)
        self._environment = dict(os.environb)
        self._modes = _modes(device)

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What changes in here is meant to last."""
        environment, modes = dict(os.environb), _modes(self._device)
        yield
        self._environment |= _changes(environment, os.environb)
        self._modes |= _changes(modes, _modes(self._device))

    def restore(self) -> bool:
        """Returns whether the process is fit for another case."""
        os.chdir(self._folder)
        warnings.filters[:] = self._filters  # type: ignore[index]
        now = dict(os.environb)
        for name in now.keys() - self._environment.keys():
            os.environb.pop(name, None)
        os.environb.update(_changes(now, self._environment))
        return _modes(self._device) == self._modes and groups_held() <= _MOST_GROUPS


def groups_held() -> int:
    """How many process groups this rank is a member of."""
    return len(dist.distributed_c10d._world.pg_map)


def _changes(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in new.items() if old.get(name) != value}


def _modes(device: torch.device) -> dict[str, object]:
    group = dist.group.WORLD
    modes: dict[str, object] = {
        "default group": group and weakref.ref(group),
        "streams": [(stream, getattr(stream, "closed", True)) for stream in (sys.stdout, sys.stderr)],
        "dtype": torch.get_default_dtype(),
        "device": torch.get_default_device(),
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "anomaly": torch.is_anomaly_enabled(),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled(device.type)),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "precision": torch.backends.cuda.matmul.fp32_precision,
        "threads": torch.get_num_threads(),
        "mode stacks": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "module hooks": (len(nn_module._global_forward_pre_hooks), len(nn_module._global_forward_hooks)),
    }
    if device.type != "cpu":
        module = torch.get_device_module(device)
        modes["current device and stream"] = (module.current_device(), module.current_stream().stream_id)
    return modes
