"""Sees which samples of a data set a rank's loader takes in an epoch."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from fsdp_conformance.check.journal import Epoch
from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.rank.loop import Loop
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.imports.patching import intercept

#: Of each line that iterates over a loader.
_EPOCHS_KEPT = 2
_DEEPEST_SAMPLER = 4


class Epochs:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._taken: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()
        self._ended: Counter[str] = Counter()

    def install(self) -> None:
        intercept(_BaseDataLoaderIter, "_next_index", self._next_index)

    def _next_index(self, take: Callable[[], Any], iterator: Any) -> Any:
        try:
            batch = take()
        except StopIteration:
            with self._loop.observing(Rule.BATCHES):
                self._end(iterator, self._taken.pop(iterator, []))
            raise
        if not iterator._dataset_kind:  # an iterable data set has no indices
            self._taken.setdefault(iterator, []).append(batch)
        return batch

    def _end(self, iterator: Any, batches: list[Any]) -> None:
        indices = [index for batch in batches for index in (batch if isinstance(batch, list) else [batch])]
        if not indices or any(type(index) is not int for index in indices):
            return
        line = lines.current_line()
        self._ended[line] += 1
        if self._ended[line] <= _EPOCHS_KEPT and hasattr(iterator._dataset, "__len__"):
            size, is_split = len(iterator._dataset), _is_distributed(iterator._index_sampler)
            epoch = Epoch(
                self._loop.step, line, self._ended[line], size, tuple(indices), len(batches), is_split
            )
            self._loop.send(epoch)


def _is_distributed(sampler: Any) -> bool:
    """A subclass may leave samples out on purpose."""
    for _ in range(_DEEPEST_SAMPLER):
        if type(sampler) is DistributedSampler:
            return True
        sampler = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)
    return False
