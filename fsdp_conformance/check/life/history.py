"""The samples of a run's weights after each step, put together from its ranks."""

import math

import numpy
import torch

from fsdp_conformance.check.journal import Catalogue, Parameter, Samples, SavedTensor, Weights
from fsdp_conformance.check.records import Run


class History:
    def __init__(self, run: Run) -> None:
        self.parameters: dict[str, Parameter] = {}
        self.aliases: dict[str, str] = {}
        self.others: set[str] = set()
        self.frozen: dict[str, tuple[int, Samples]] = {}
        self._by_name: dict[str, Samples] = {}
        self.steps = max((each.steps_done for each in run.entries(Weights)), default=0)
        for log in run.logs:
            for catalogue in log.entries(Catalogue)[-1:]:
                self._add(catalogue, log.entries(Weights))

    def _add(self, catalogue: Catalogue, entries: list[Weights]) -> None:
        self.parameters |= catalogue.trainable
        self.aliases |= catalogue.aliases
        self.others |= catalogue.others
        for name, (numel, own) in catalogue.frozen.items():
            self.frozen[name] = numel, _filled(self.frozen.get(name, (numel, own))[1], own)
        if not entries:
            return
        shape = (len(catalogue.trainable), self.steps + 1, entries[0].rows.shape[1])
        table = numpy.full(shape, numpy.nan, numpy.float32)
        for each in entries:
            table[: len(each.rows), each.steps_done] = each.rows
        for name, own in zip(catalogue.trainable, table, strict=True):
            self._by_name[name] = _filled(self._by_name.get(name, own), own)

    def of(self, name: str) -> Samples:
        """One row for the start, and one for each step."""
        return self._by_name[name]

    def is_frozen_weight(self, tensor: SavedTensor) -> bool:
        """Under any name, and in some precision that it is gathered in."""
        numel, dtypes = math.prod(tensor.shape), {tensor.dtype, "bfloat16", "float16"}
        alike = (own for size, own in self.frozen.values() if size == numel and not numpy.isnan(own).all())
        return any(equal(rounded(own, each), tensor.samples).all() for own in alike for each in dtypes)

    def agrees(self, steps_done: int, other: "History", other_steps_done: int) -> bool:
        """Bit for bit."""
        if steps_done > self.steps or other_steps_done > other.steps or not self._by_name:
            return False
        return all(
            name in other._by_name and bool(equal(own[steps_done], other.of(name)[other_steps_done]).all())
            for name, own in self._by_name.items()
        )


def _filled(known: Samples, more: Samples) -> Samples:
    return numpy.where(numpy.isnan(known), more, known)


def equal(ours: Samples, theirs: Samples) -> Samples:
    """What either does not hold counts as equal."""
    return (ours == theirs) | numpy.isnan(ours) | numpy.isnan(theirs)


def rounded(samples: Samples, dtype: str) -> Samples:
    return torch.from_numpy(samples).to(getattr(torch, dtype)).float().numpy()
