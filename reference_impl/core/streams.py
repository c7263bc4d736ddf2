"""A stream beside the one that computes, so that communication overlaps with computation."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

import torch


class SideStream:
    """Without an accelerator there are no streams: work runs where it is issued and no wait is needed.

    "Compute" is whichever stream is current at the time, which need not be the default one.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._head_start: torch.Event | None = None
        self.is_real = device is not None and device.type != "cpu"

    @cached_property
    def _stream(self) -> torch.Stream:
        return torch.Stream(self._device)

    @property
    def stream(self) -> torch.Stream:
        return self._stream

    @contextmanager
    def current(self) -> Iterator[None]:
        """Issue work, and allocate memory, on this stream."""
        if not self.is_real:
            yield
            return
        compute = torch.accelerator.current_stream(self._device)
        torch.accelerator.set_stream(self._stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(compute)

    def after_compute(self) -> AbstractContextManager[None]:
        """Like `current`, for work on what compute has issued so far."""
        self.catch_up()
        return self.current()

    def start_next_after(self, event: torch.Event | None) -> None:
        """The next `wait_for_compute` waits only for `event`, and not for what was issued after it."""
        self._head_start = event

    def wait_for_compute(self) -> None:
        event, self._head_start = self._head_start, None
        if self.is_real and event is not None:
            event.wait(self._stream)
        else:
            self.catch_up()

    def catch_up(self) -> None:
        if self.is_real:
            self._stream.wait_stream(torch.accelerator.current_stream(self._device))

    def mark(self) -> torch.Event | None:
        return self._stream.record_event() if self.is_real else None

    def block_compute(self, mark: torch.Event | None) -> None:
        """Make later computation wait for what was issued here before `mark`."""
        if mark is not None:
            torch.accelerator.current_stream(self._device).wait_event(mark)

    @contextmanager
    def detour(self, stream: torch.Stream | None) -> Iterator[None]:
        """While this stream is current: carry on with its work on the user's `stream`."""
        if stream is None or not self.is_real:
            yield
            return
        stream.wait_stream(self._stream)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(self._stream)
            self._stream.wait_stream(stream)

    def block_host(self) -> None:
        if self.is_real:
            self._stream.synchronize()


class Streams:
    """The side streams of one model, or of several that share them."""

    def __init__(self, device: torch.device) -> None:
        self.gather = SideStream(device)
        self.reduce = SideStream(device)
        self.order = SideStream(device)
