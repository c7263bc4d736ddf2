"""`torch.sim`: the functions of `torch.cuda` that PyTorch and libraries expect of a device module."""

import contextlib
import os
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import accelerator

from fsdp_conformance.sim.names import DEVICE_COUNT, DEVICE_COUNT_VARIABLE, DEVICE_TYPE
from fsdp_conformance.spec.errors import SetupError

DeviceLike = torch.device | str | int | None

_DEVICE_TYPE_NUMBER = torch._C._autograd.DeviceType.PrivateUse1.value

# Activation checkpointing saves the state of the generators only if it finds this.
_initialized = True


def _index(device: DeviceLike) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != DEVICE_TYPE:
            raise ValueError(f"Expected a {DEVICE_TYPE} device, but got: {device}")
        device = device.index
    return current_device() if device is None or device < 0 else device


# Devices


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def init() -> None:
    """The device needs no initialisation, which is why a process may fork after installing it."""


# Until it has called this, torch 2.11 takes the device to be idle and skips `synchronize`.
_lazy_init = init


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    text = os.environ.get(DEVICE_COUNT_VARIABLE, "").strip() or str(DEVICE_COUNT)
    if not (text.isdecimal() and 1 <= int(text) <= DEVICE_COUNT):
        raise SetupError(
            f"{DEVICE_COUNT_VARIABLE} is {text!r}. Give a whole number from 1 to {DEVICE_COUNT}."
        )
    return int(text)


def current_device() -> int:
    return accelerator.current_device_index()


def set_device(device: DeviceLike) -> None:
    accelerator.set_device_index(_index(device))


class device(accelerator.device_index):
    def __init__(self, device: DeviceLike) -> None:
        super().__init__(_index(device))


def get_device_name(device: DeviceLike = None) -> str:
    return "simulated accelerator"


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    return DeviceProperties(get_device_name(device), total_memory=mem_get_info(device)[1])


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


# Streams and events

_priorities: dict[tuple[int, int], int] = {}


class Event(torch.Event):
    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        return super().__new__(cls, DEVICE_TYPE, enable_timing=enable_timing)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_at: float | None = None

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(current_stream() if stream is None else stream)
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds of the host's clock, since kernels run as they are launched."""
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * float(end_event._recorded_at - self._recorded_at)


class Stream(torch.Stream):
    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        stream = super().__new__(cls, torch.device(DEVICE_TYPE, _index(device)), priority=priority)
        _priorities[stream.device_index, stream.stream_id] = priority
        return stream

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has taken the arguments."""

    @property
    def priority(self) -> int:
        return _priorities.get((self.device_index, self.stream_id), 0)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def wait_event(self, event: Any) -> None:
        """`torch.Stream`'s own takes any object for an event."""
        event.wait(self)

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event


def _existing_stream(stream_id: int, index: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=index, device_type=_DEVICE_TYPE_NUMBER)


def current_stream(device: DeviceLike = None) -> Stream:
    index = _index(device)
    return _existing_stream(torch._C._accelerator_getStream(index).stream_id, index)


def default_stream(device: DeviceLike = None) -> Stream:
    return _existing_stream(0, _index(device))


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        accelerator.set_stream(stream)


class StreamContext(contextlib.AbstractContextManager[None]):
    """Makes a stream and its device current. With None it does nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._previous: list[Stream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous = [current_stream(self.stream.device_index), current_stream()]
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        for previous in self._previous:
            set_stream(previous)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def synchronize(device: DeviceLike = None) -> None:
    accelerator.synchronize(_index(device))


def _sleep(cycles: int) -> None:
    """Keeps the current stream busy, as a clock of 2 GHz would. Only in deferred mode does that take time."""
    torch.ops.sim.sleep(cycles / 2e9)


def is_current_stream_capturing() -> bool:
    return False


# Memory


def memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    return accelerator.memory_stats(_index(device))


def memory_allocated(device: DeviceLike = None) -> int:
    return accelerator.memory_allocated(_index(device))


def max_memory_allocated(device: DeviceLike = None) -> int:
    return accelerator.max_memory_allocated(_index(device))


memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    current, peak = memory_allocated(device), max_memory_allocated(device)
    return f"Memory of simulated device {_index(device)}: {current} bytes allocated, {peak} at the peak.\n"


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    accelerator.reset_peak_memory_stats(_index(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    accelerator.reset_accumulated_memory_stats(_index(device))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    return accelerator.get_memory_info(_index(device))


def empty_cache() -> None:
    """Nothing is cached, but a ledger notes the call."""
    torch.ops.sim.empty_cache()


# Random numbers


def _generator(device: DeviceLike = None) -> torch.Generator:
    return torch.ops.sim.default_generator(_index(device))


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(DEVICE_COUNT):
        _generator(index).manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(DEVICE_COUNT)]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
