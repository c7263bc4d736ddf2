"""Everything that the harness needs from a device, with defaults for any `torch.accelerator`."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
import torch.distributed as dist

from fsdp_conformance.spec.errors import NotRun

#: Lists the bytes of each live allocation, and the line that made it; given `True`, those of the last peak.
Allocations = Callable[[bool], list[tuple[int, str]]]


class RaceLog(Protocol):
    """What a race checker saw; complete once its context has ended."""

    @property
    def races(self) -> Sequence[object]: ...

    @property
    def accesses(self) -> int: ...


class DeviceHooks:
    """One device type. A vendor overrides what differs and sets `Adapter.device_hooks`.

    Args:
        device_type: The name that `torch.device` takes, such as "npu".
    """

    #: Allocations are rounded up to a multiple of this many bytes.
    allocation_granularity: int = 512
    #: The backend for ranks that share a device; `None` if they cannot.
    shared_backend: str | None = "gloo"
    #: With gloo as the backend, the harness copies each collective's tensors through the host.
    gloo_needs_host_copies: bool = True

    def __init__(self, device_type: str) -> None:
        self.type = device_type

    def install(self) -> None:
        """Register the device type with PyTorch. Runs before ranks are forked: do not open the device."""

    def count(self) -> int:
        """The number of devices on this node."""
        module = torch.get_device_module(self.type)
        return int(module.device_count()) if module.is_available() else 0

    def name(self) -> str:
        """The device's model, for reports."""
        module = torch.get_device_module(self.type)
        return str(module.get_device_name(0)) if hasattr(module, "get_device_name") else self.type

    def backend(self) -> str:
        """The backend when each rank has a device of its own."""
        return dist.Backend.default_device_backend_map.get(self.type, "gloo")

    def activate(self, index: int) -> torch.device:
        """Make device `index` this thread's current one."""
        torch.get_device_module(self.type).set_device(index)
        return torch.device(self.type, index)

    def share_device(self, rank: int) -> None:
        """Runs on each rank of a world in which ranks share devices, before it joins its group."""

    def make_deterministic(self) -> None:
        """Some cases compare two runs bit for bit. Runs before ranks are forked."""
        torch.use_deterministic_algorithms(True, warn_only=True)
        # That would fill every `torch.empty`: a write on the allocating stream, which can itself race.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        # With `warn_only`, the fused kernels of attention keep their unordered sums.
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)

    def synchronize(self) -> None:
        """Wait for all streams of the current device."""
        torch.get_device_module(self.type).synchronize()

    def memory_allocated(self) -> int:
        """Bytes in live tensors on the current device."""
        return self._memory_figure("memory_allocated")

    def peak_memory(self) -> int:
        """The most that `memory_allocated` has been since `reset_peak_memory`."""
        return self._memory_figure("max_memory_allocated")

    def reset_peak_memory(self) -> None:
        self._memory_figure("reset_peak_memory_stats")

    def track_allocations(self) -> AbstractContextManager[Allocations] | None:
        """Says where memory was allocated. With `None`, a failure lists live tensors by shape alone."""
        return None

    def delay(self) -> None:
        """Keep the current stream busy for a few milliseconds, without blocking the host."""
        block = torch.ones(2048, 2048, device=self.type)
        for _ in range(4):
            block.mm(block)

    def record_races(self) -> AbstractContextManager[RaceLog] | None:
        """A happens-before checker. With `None`, the `streams` suite injects delays instead."""
        return None

    def count_kernels(self) -> AbstractContextManager[Counter[str]] | None:
        """Counts calls of the backend's own kernels, by names like "aten::convolution".

        With `None`, the `backend` suite counts the operators that are dispatched with device tensors.
        """
        return None

    def _memory_figure(self, name: str) -> int:
        for module in (torch.get_device_module(self.type), torch.accelerator):
            try:
                return int(getattr(module, name)() or 0)
            except (AttributeError, RuntimeError):
                continue
        raise NotRun(f"device {self.type!r} has no `{name}`; supply the figures with DeviceHooks")
