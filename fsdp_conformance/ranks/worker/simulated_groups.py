"""Threaded and fake process groups: the one file that touches `torch.testing._internal`."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from traceback import FrameSummary
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist


def allow_threaded_groups(device_type: str) -> None:
    """From now on, each thread of this process has a distributed world of its own."""
    from torch.testing._internal.distributed import multi_threaded_pg

    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
    _allow_device("threaded", device_type)
    if device_type != "cpu":
        _order_streams(multi_threaded_pg.Collective, torch.get_device_module(device_type))


def _order_streams(collective: Any, streams: Any) -> None:
    """The first rank's thread copies everybody's data, on its own stream and with no regard for theirs."""
    join = collective.join

    def join_in_order(self: Any, rank: int, data: Any) -> Any:
        streams.current_stream().synchronize()
        if rank == 0:
            self._collective = SimpleNamespace(work=partial(copy_and_wait, self._collective.work))
        return join(self, rank, data)

    def copy_and_wait(work: Callable[[Any], None], data: Any) -> None:
        work(data)
        streams.current_stream().synchronize()

    collective.join = join_in_order


def join_threaded_group(rank: int, world_size: int, store: dist.Store, timeout: timedelta) -> None:
    dist.init_process_group("threaded", rank=rank, world_size=world_size, store=store, timeout=timeout)
    # Otherwise all ranks' backwards queue on one device thread, and its first collective blocks them all.
    torch.autograd.set_multithreading_enabled(False)


def is_in_threaded_collective(stack: list[FrameSummary]) -> bool:
    callers = [frame.filename for frame in stack if not frame.filename.endswith("threading.py")]
    return bool(callers) and callers[-1].endswith("multi_threaded_pg.py")


def join_fake_group(rank: int, world_size: int, device_type: str) -> None:
    from torch.testing._internal.distributed import fake_pg

    _allow_device("fake", device_type)
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=fake_pg.FakeStore())


def _allow_device(backend: str, device_type: str) -> None:
    if device_type not in dist.Backend.backend_capability[backend]:
        dist.Backend.backend_capability[backend].append(device_type)
