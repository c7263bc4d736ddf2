"""How much memory a rank holds, seen from outside: the allocator's figures and a census of tensors."""

import gc
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from fsdp_conformance.devices.hooks import Allocations, DeviceHooks
from fsdp_conformance.observe.records import Notes
from fsdp_conformance.report.results import MemoryChart
from fsdp_conformance.spec.errors import Mismatch, NotRun

_LARGEST_SHOWN = 5


def local_piece(tensor: Tensor) -> Tensor:
    piece = getattr(tensor, "_local_tensor", None)  # Megatron-FSDP sets it to `None` on a spare DTensor
    return tensor if piece is None else piece


def live_tensors() -> Iterator[Tensor]:
    """Every plain tensor that Python can reach, and their gradients. Wrappers show through their insides."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Tensor):
            gradient = _gradient_of(candidate)
            for tensor in map(local_piece, (candidate,) if gradient is None else (candidate, gradient)):
                hollow = isinstance(tensor, FakeTensor) or hasattr(tensor, "__tensor_flatten__")
                if tensor.layout is torch.strided and not hollow:
                    yield tensor


def _gradient_of(tensor: Tensor) -> Tensor | None:
    try:
        return tensor.grad if tensor.is_leaf else None
    except RuntimeError:  # a stale view of a flat parameter, which autograd refuses to describe; no leaf
        return None


def host_bytes() -> int:
    storages = [tensor.untyped_storage() for tensor in live_tensors() if tensor.device.type == "cpu"]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


@dataclass
class MemoryPhase:
    """Device bytes above the meter's baseline."""

    name: str
    before: int
    peak: int = 0
    after: int = 0

    @property
    def overhead(self) -> int:
        """What the phase needed only while it ran."""
        return self.peak - max(self.before, self.after)


class MemoryMeter:
    """Measures from the moment that it is made."""

    def __init__(
        self, rank: int, hooks: DeviceHooks, notes: Notes, allocations: Allocations | None = None
    ) -> None:
        self._rank, self._hooks, self._notes, self._allocations = rank, hooks, notes, allocations
        #: What was live at the peak of the highest phase so far.
        self._highest: tuple[int, list[tuple[int, str]]] = (0, [])
        self._timeline: list[tuple[str, int]] = []
        self._device_baseline = self._host_baseline = 0
        self._device_baseline, self._host_baseline = self.on_device(), self.on_host()

    def on_device(self, *, collect: bool = True) -> int:
        """Bytes on the accelerator; 0 if there is none. `collect`: unreachable cycles do not count."""
        if self._hooks.type == "cpu":
            return 0
        self._settle(collect=collect)
        return self._hooks.memory_allocated() - self._device_baseline

    def on_host(self) -> int:
        self._settle()
        return host_bytes() - self._host_baseline

    def held(self) -> int:
        return self.on_device() + self.on_host()

    def values_held(self) -> numpy.ndarray:
        """Every float32 in this rank's memory. No tensor, so that it does not count itself later."""
        self._settle()
        real = [t for t in live_tensors() if t.dtype == torch.float32 and not t.is_meta]
        storages = {t.untyped_storage()._cdata: t for t in real if t.untyped_storage().nbytes()}
        whole = [torch.empty(0, device=t.device).set_(t.untyped_storage()) for t in storages.values()]
        return numpy.concatenate([tensor.cpu().numpy() for tensor in whole] or [numpy.empty(0)])

    @contextmanager
    def phase(self, name: str) -> Iterator[MemoryPhase]:
        phase = MemoryPhase(name, self.on_device(collect=False))
        self._hooks.reset_peak_memory()
        yield phase
        phase.after = self.on_device(collect=False)
        phase.peak = self._hooks.peak_memory() - self._device_baseline
        if phase.peak + self._device_baseline <= 0 < phase.after:
            raise NotRun(f"device {self._hooks.type!r} reports no peak; supply it with DeviceHooks")
        if self._allocations is not None and phase.peak > self._highest[0]:
            self._highest = phase.peak, self._allocations(True)
        self._timeline += [(f"{name}: peak", phase.peak), (f"after {name}", phase.after)]

    def rounding(self, tensors: int) -> int:
        """The most that the allocator adds to this many tensors."""
        return tensors * self._hooks.allocation_granularity

    def check(self, what: str, measured: int, bound: float, *, above: int = 0) -> None:
        """Fail if `measured` exceeds `bound`. Both are counted from `above` bytes."""
        if measured <= bound:
            return
        labels, values = zip(*self._timeline, (what, measured + above), strict=True)
        self._notes.chart = MemoryChart(what, list(labels), list(values), int(bound) + above)
        raise Mismatch(
            f"{what}: {measured:,} bytes on rank {self._rank}, where at most {int(bound):,} are due\n"
            + "\n".join(self._largest())
        )

    def _settle(self, *, collect: bool = True) -> None:
        self._hooks.synchronize()  # Work that is still queued holds tensors, of the host too.
        if collect:
            time.sleep(0.005)  # a backend's thread needs the interpreter's lock to drop a finished collective
            gc.collect()

    def _largest(self) -> Iterator[str]:
        if self._allocations is not None:
            yield from _ranking(
                "on the device at the highest peak, by where they were made", self._highest[1]
            )
            yield from _ranking("on the device now, by where they were made", self._allocations(False))
        untracked = [t for t in live_tensors() if not t.is_meta and (t.is_cpu or self._allocations is None)]
        storages = {t.untyped_storage()._cdata: t for t in sorted(untracked, key=Tensor.numel)}.values()
        yield from _ranking(
            "that Python can reach" if self._allocations is None else "on the host",
            [(t.untyped_storage().nbytes(), f"{t.dtype} {tuple(t.shape)} on {t.device}") for t in storages],
        )


def _ranking(where: str, tensors: list[tuple[int, str]]) -> Iterator[str]:
    """Like tensors count together: a leak is often many small ones."""
    groups = sorted(Counter(tensors).items(), key=lambda group: -group[0][0] * group[1])
    if lines := [f"  {number} x {size:,} bytes: {what}" for (size, what), number in groups if size]:
        yield from (f"the largest tensors {where}:", *lines[:_LARGEST_SHOWN])
