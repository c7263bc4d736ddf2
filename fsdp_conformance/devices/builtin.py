"""The device types that need more than the defaults."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from fsdp_conformance import sim
from fsdp_conformance.devices.cuda_history import recorded_history
from fsdp_conformance.devices.hooks import Allocations, DeviceHooks, RaceLog
from fsdp_conformance.sim.deferral import is_deferred
from fsdp_conformance.sim.origins import track_origins
from fsdp_conformance.spec.errors import NotRun

#: About 10 ms.
_DELAY_CYCLES = 20_000_000


class CpuHooks(DeviceHooks):
    allocation_granularity = 1
    gloo_needs_host_copies = False

    def __init__(self) -> None:
        super().__init__("cpu")

    def count(self) -> int:
        return 0

    def activate(self, index: int) -> torch.device:
        return torch.device("cpu")

    def make_deterministic(self) -> None:
        """Without streams, filling new memory with NaN does no harm, and shows who reads it."""
        torch.use_deterministic_algorithms(True, warn_only=True)

    def _memory_figure(self, name: str) -> int:
        raise NotRun("cpu has no allocator statistics; use --fsdp-device sim")


class CudaHooks(DeviceHooks):
    def __init__(self) -> None:
        super().__init__("cuda")

    def share_device(self, rank: int) -> None:
        """NCCL refuses two ranks on one GPU of one host. Ranks on hosts of their own meet over sockets."""
        os.environ.update(NCCL_HOSTID=f"fsdp-conformance-{rank}", NCCL_NET="Socket")

    def delay(self) -> None:
        torch.cuda._sleep(_DELAY_CYCLES)

    def track_allocations(self) -> AbstractContextManager[Allocations]:
        return recorded_history()


class SimHooks(DeviceHooks):
    def __init__(self) -> None:
        super().__init__("sim")

    @property
    def gloo_needs_host_copies(self) -> bool:  # type: ignore[override]
        """Deferred mode stands in for a GPU, so ranks that share a device take a GPU's path."""
        return is_deferred()

    def install(self) -> None:
        sim.install()

    def name(self) -> str:
        return "simulated accelerator" + ", deferred" * is_deferred()

    def backend(self) -> str:
        return sim.BACKEND

    def delay(self) -> None:
        torch.get_device_module(self.type)._sleep(_DELAY_CYCLES)

    def record_races(self) -> AbstractContextManager[RaceLog] | None:
        return None if is_deferred() else sim.record_races()

    def track_allocations(self) -> AbstractContextManager[Allocations]:
        return track_origins()

    def count_kernels(self) -> AbstractContextManager[Counter[str]] | None:
        return None if is_deferred() else _sims_kernels()


@contextmanager
def _sims_kernels() -> Iterator[Counter[str]]:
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
