"""Probes of what makes the work of one stream wait for that of another."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fsdp_conformance.trial.timing import Mark

#: Runs on the first stream, after its mark. It gets the device's module, both streams and a tensor.
Link = Callable[[Any, Any, Any, torch.Tensor], object]


def between_streams(link: Link, device: torch.device, first: Mark, second: Mark) -> None:
    streams, x = torch.get_device_module(device), torch.ones(8, device=device)
    one, other = streams.Stream(), streams.Stream()
    for _ in range(2):  # A first use may load kernels or allocate, and so wait for the device.
        streams.synchronize()
        with streams.stream(one):
            link(streams, one, other, x)
    streams.synchronize()
    with streams.stream(one):
        first()
        link(streams, one, other, x)
    with streams.stream(other):
        second()


def _on_host(x: torch.Tensor, pinned: bool) -> torch.Tensor:
    return torch.zeros(x.shape, pin_memory=pinned)


def _all_reduce_twice(streams: Any, one: Any, other: Any, x: torch.Tensor) -> None:
    dist.all_reduce(x.clone())
    with streams.stream(other):
        dist.all_reduce(x.clone())


def _await_elsewhere(streams: Any, one: Any, other: Any, x: torch.Tensor) -> None:
    work = dist.all_reduce(x.clone(), async_op=True)
    with streams.stream(other):
        work.wait()


LINKS: dict[str, Link] = {
    "nothing": lambda *_: None,
    "wait_stream": lambda _, one, other, x: other.wait_stream(one),
    "wait_stream the wrong way": lambda _, one, other, x: one.wait_stream(other),
    "wait_event": lambda _, one, other, x: other.wait_event(one.record_event()),
    "an event that was never recorded": lambda streams, one, other, x: other.wait_event(streams.Event()),
    "Event.synchronize": lambda _, one, other, x: one.record_event().synchronize(),
    "Stream.synchronize": lambda _, one, other, x: one.synchronize(),
    "the other stream's synchronize": lambda _, one, other, x: other.synchronize(),
    "the device's synchronize": lambda streams, *_: streams.synchronize(),
    "item": lambda _, one, other, x: x.sum().item(),
    "nonzero": lambda _, one, other, x: x.nonzero(),
    "a blocking upload": lambda _, one, other, x: _on_host(x, True).to(x.device),
    "a pinned upload": lambda _, one, other, x: _on_host(x, True).to(x.device, non_blocking=True),
    "a pageable upload": lambda _, one, other, x: _on_host(x, False).to(x.device, non_blocking=True),
    "a pinned download": lambda _, one, other, x: _on_host(x, True).copy_(x, non_blocking=True),
    "a pageable download": lambda _, one, other, x: _on_host(x, False).copy_(x, non_blocking=True),
    "a collective": lambda _, one, other, x: dist.all_reduce(x.clone()),
    "a collective on each, of one group": _all_reduce_twice,
    "Work.wait on the first": lambda _, one, other, x: dist.all_reduce(x.clone(), async_op=True).wait(),
    "Work.wait on the second": _await_elsewhere,
    "a barrier": lambda *_: dist.barrier(),
}
