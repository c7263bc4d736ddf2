"""Probes of what makes the work of one stream wait for that of another."""

from collections.abc import Callable
from functools import cache, partial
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


def _all_reduce_twice(streams: Any, one: Any, other: Any, x: torch.Tensor, alone: bool = False) -> None:
    group = _own_group() if alone else None
    dist.all_reduce(x.clone(), group=group)
    with streams.stream(other):
        dist.all_reduce(x.clone(), group=group)


@cache
def _own_group() -> Any:
    return dist.new_subgroups(1)[0]


def _await_future(streams: Any, one: Any, other: Any, x: torch.Tensor) -> None:
    future = dist.all_reduce(x.clone(), async_op=True).get_future()
    with streams.stream(other):
        future.wait()


def _backward_from_the_second(streams: Any, one: Any, other: Any, x: torch.Tensor) -> None:
    loss = x.clone().requires_grad_().exp().sum()
    with streams.stream(other):
        loss.backward()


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
    "equal": lambda _, one, other, x: torch.equal(x, x + 1),
    "indexing by a mask": lambda _, one, other, x: x[x > 0],
    "assigning a number under a mask": lambda _, one, other, x: x.clone().__setitem__(x > 0, 2.0),
    "indexing by CPU indices": lambda _, one, other, x: x[torch.tensor([0, 1])],
    "assigning a number to an element": lambda _, one, other, x: x.clone().__setitem__(0, 2.0),
    "assigning a number to a slice": lambda _, one, other, x: x.clone().__setitem__(slice(2), 2.0),
    "assigning a number at indices": lambda _, one, other, x: x.clone().__setitem__(x.long(), 2.0),
    "assigning a tensor under a mask": lambda _, one, other, x: x.clone().__setitem__(x > 0, x.sum()),
    "multiplying by a CPU scalar": lambda _, one, other, x: x * torch.tensor(2.0),
    "a tensor from a number": lambda _, one, other, x: torch.tensor(2.0, device=x.device),
    "unique": lambda _, one, other, x: x.unique(),
    "bincount": lambda _, one, other, x: x.long().bincount(),
    "repeat_interleave": lambda _, one, other, x: x.repeat_interleave(x.long()),
    "a backward pass from the second": _backward_from_the_second,
    "a blocking upload": lambda _, one, other, x: _on_host(x, True).to(x.device),
    "a pinned upload": lambda _, one, other, x: _on_host(x, True).to(x.device, non_blocking=True),
    "a pageable upload": lambda _, one, other, x: _on_host(x, False).to(x.device, non_blocking=True),
    "a pinned download": lambda _, one, other, x: _on_host(x, True).copy_(x, non_blocking=True),
    "a pageable download": lambda _, one, other, x: _on_host(x, False).copy_(x, non_blocking=True),
    "an upload with a cast": lambda _, one, other, x: _on_host(x, True).to(x.device, torch.half, True),
    "a download with a cast": lambda _, one, other, x: _on_host(x, True).copy_(x.half(), non_blocking=True),
    "a download to a new tensor": lambda _, one, other, x: x.to("cpu", non_blocking=True),
    "a download with gaps": lambda _, one, other, x: _on_host(x, True)[::2].copy_(x[:4], non_blocking=True),
    "a collective": lambda _, one, other, x: dist.all_reduce(x.clone()),
    "a collective on each, of one group": _all_reduce_twice,
    "a collective on each, of one rank": partial(_all_reduce_twice, alone=True),
    "Future.wait on the second": _await_future,
    "Work.wait on the first": lambda _, one, other, x: dist.all_reduce(x.clone(), async_op=True).wait(),
    "Work.wait on the second": _await_elsewhere,
    "a barrier": lambda *_: dist.barrier(),
}
