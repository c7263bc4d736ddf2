"""Deferred mode: work really waits its turn on its stream, so a missing wait can change a result."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from fsdp_conformance.sim.names import DEFERRED_VARIABLE


@functools.cache
def is_deferred() -> bool:
    """Settled when the device is installed."""
    return os.environ.get(DEFERRED_VARIABLE, "").strip().lower() not in ("", "0", "false", "no", "off")


@functools.cache
def _thread_of(communicator: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, f"sim {communicator}")


def defer_collective(
    communicator: str, device: int, stream: int | None, transfer: Callable[[], object]
) -> None:
    """Run `transfer` when its stream gets there, and after the communicator's earlier ones."""
    start, end = torch.ops.sim.hold_stream(device, stream)

    def carry_out() -> None:
        failure = ""
        try:
            torch.ops.sim.await_start(start)
            transfer()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        torch.ops.sim.close_event(end, failure)

    _thread_of(communicator).submit(carry_out)


def await_collectives(communicator: str) -> None:
    _thread_of(communicator).submit(int).result()
