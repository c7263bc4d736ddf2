"""The harness's own trace of collectives, taken in PyTorch's dispatcher below every Python API."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from fsdp_conformance.observe.records import Collective

#: c10d operator -> (kind, the argument that holds the whole, unsharded data).
_OPERATORS = {
    "_allgather_base_": ("all_gather", 0),
    "allgather_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "reduce_": ("reduce", 0),
    "broadcast_": ("broadcast", 0),
    "gather_": ("gather", 1),
    "gather_into_tensor_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "barrier": ("barrier", 0),
    "send": ("send", 0),
    "recv_": ("recv", 0),
}


class Trace:
    """The collectives that this process has issued in the current case."""

    def __init__(self) -> None:
        self.collectives: list[Collective] = []
        self.counts: dict[str, int] = {}
        #: Makes a context for the issuing of each device's collective, given its kind, `async_op`, and
        #: for an all-gather what this rank sends.
        self.around: Callable[[str, bool, list[torch.Tensor]], AbstractContextManager[object]] | None = None
        #: Called as each collective is recorded.
        self.listener: Callable[[], None] | None = None

    def clear(self) -> None:
        self.collectives, self.counts, self.around = [], {}, None

    def record(
        self,
        kind: str,
        group: str,
        ranks: tuple[int, ...],
        tensors: list[torch.Tensor],
        is_async: bool = False,
    ) -> None:
        index = self.counts.get(group, 0)
        if kind not in ("send", "recv"):  # these involve two ranks, not the group
            self.counts[group] = index + 1
        dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else ""
        nbytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        self.collectives.append(Collective(kind, group, ranks, index, dtype, nbytes, is_async))

    @contextmanager
    def window(self) -> Iterator[list[Collective]]:
        """Yields a list that, once the context ends, holds the collectives issued inside it."""
        start = len(self.collectives)
        seen: list[Collective] = []
        yield seen
        seen += [c for c in self.collectives[start:] if c.kind != "exchange"]


#: The dispatcher is process-wide, so the trace is too.
TRACE = Trace()
#: Each group's name in the trace, and its ranks.
_groups: WeakKeyDictionary[dist.ProcessGroup, tuple[str, tuple[int, ...]]] = WeakKeyDictionary()


@cache
def install_trace() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name, (kind, position) in _OPERATORS.items():
        if hasattr(torch.ops.c10d, name):  # Older releases lack some.
            kernel = _tracing_kernel(getattr(torch.ops.c10d, name).default, kind, position)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _tracing_kernel(operator: Any, kind: str, position: int) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]
    group_position = names.index("process_group")
    async_position = names.index("async_op") if "async_op" in names else len(names)
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        group = dist.ProcessGroup.unbox(args[group_position])
        if group not in _groups:
            ranks = _ranks_of(group)
            _groups[group] = f"{group.group_name}@{ranks[0] if ranks else ''}", ranks
        tensors = _flattened(args[position])
        is_async = args[async_position] if async_position < len(args) else kwargs.get("async_op", True)
        TRACE.record(kind, *_groups[group], tensors, is_async)
        if TRACE.listener is not None:
            TRACE.listener()
        if TRACE.around is None or not tensors or tensors[0].is_cpu:
            return operator.redispatch(keyset & below, *args, **kwargs)
        with TRACE.around(kind, is_async, _flattened(args[1]) if kind == "all_gather" else []):
            return operator.redispatch(keyset & below, *args, **kwargs)

    return kernel


def _ranks_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    try:
        return tuple(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):  # made without torch.distributed's registry
        return ()


def _flattened(tensors: torch.Tensor | list[Any]) -> list[torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        return [tensors]
    return [tensor for item in tensors for tensor in (item if isinstance(item, list) else (item,))]
