"""A stream beside the one that computes, so that communication overlaps with computation."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch


class SideStream:
    """Without an accelerator there are no streams: work runs where it is issued and no wait is needed.

    "Compute" is whichever stream is current at the time, which need not be the default one.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self.is_real = device is not None and device.type != "cpu"

    @cached_property
    def _stream(self) -> torch.Stream:
        return torch.Stream(self._device)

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

    def wait_for_compute(self) -> None:
        if self.is_real:
            self._stream.wait_stream(torch.accelerator.current_stream(self._device))

    def block_compute(self) -> None:
        """Make later computation wait for everything issued here so far."""
        if self.is_real:
            torch.accelerator.current_stream(self._device).wait_stream(self._stream)

    def block_host(self) -> None:
        if self.is_real:
            self._stream.synchronize()
