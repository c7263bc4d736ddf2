"""The device types that need more than the defaults."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from fsdp_conformance import sim
from fsdp_conformance.devices.hooks import DeviceHooks, RaceLog
from fsdp_conformance.errors import NotRun


class CpuHooks(DeviceHooks):
    allocation_granularity = 1
    gloo_needs_host_copies = False

    def __init__(self) -> None:
        super().__init__("cpu")

    def count(self) -> int:
        return 0

    def activate(self, index: int) -> torch.device:
        return torch.device("cpu")

    def _memory_figure(self, name: str) -> int:
        raise NotRun("cpu has no allocator statistics; use --fsdp-device sim")


class CudaHooks(DeviceHooks):
    def __init__(self) -> None:
        super().__init__("cuda")

    def delay(self) -> None:
        torch.cuda._sleep(20_000_000)  # clock cycles: about 10 ms


class SimHooks(DeviceHooks):
    gloo_needs_host_copies = False

    def __init__(self) -> None:
        super().__init__("sim")

    def install(self) -> None:
        sim.install()

    def name(self) -> str:
        return "simulated accelerator"

    def backend(self) -> str:
        return sim.BACKEND

    def delay(self) -> None:
        """Kernels run at once on `sim`, so there is nothing to delay."""

    def record_races(self) -> AbstractContextManager[RaceLog]:
        return sim.record_races()

    @contextmanager
    def count_kernels(self) -> Iterator[Counter[str]]:
        counts: Counter[str] = Counter()
        with sim.count_kernels() as kernels:
            yield counts
        counts.update(kernels.counts)


def hooks_for(device_type: str, own: DeviceHooks | None = None) -> DeviceHooks:
    """The hooks for a device type; an adapter's `own` win where they are for that type."""
    if own is not None and own.type == device_type:
        return own
    built_in = {"cpu": CpuHooks, "cuda": CudaHooks, "sim": SimHooks}
    return built_in[device_type]() if device_type in built_in else DeviceHooks(device_type)
