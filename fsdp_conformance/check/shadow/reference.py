"""The script's own run, as whole tensors that are put together from its ranks' pieces."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fsdp_conformance.check.rank.snapshots import RecordedForward, Snapshot, Store

Key = tuple[int, int]


class Reference:
    def __init__(self, store: Store, rank: int) -> None:
        self._store, self._rank = store, rank
        self.keys = store.keys()
        self._places: dict[tuple[int, str], tuple[int, Tensor | None]] = {}
        #: The step in whose snapshot a parameter's first values are.
        self._starts: dict[str, Key] = {}
        for key in self.keys:
            for owner, snapshot in store.load(key).items():
                self._places |= {(owner, name): place for name, place in snapshot.places.items()}
                self._starts |= {name: key for name in snapshot.start if name not in self._starts}

    def own(self, key: Key) -> Snapshot:
        return self._store.load(key)[self._rank]

    def forwards(self) -> Iterator[RecordedForward]:
        return (forward for key in self.keys for forward in self.own(key).forwards)

    def names(self, key: Key) -> list[str]:
        """The parameters that the step's optimizer held, as far as this rank has a part in them."""
        snapshots = self._store.load(key).values()
        held = dict.fromkeys(
            name for each in snapshots for name, values in each.before.items() if len(values)
        )
        return [name for name in held if (self._rank, name) in self._places]

    def start(self, name: str) -> Tensor | None:
        return self.whole(self._starts[name], "start", name) if name in self._starts else None

    def pieces(self, key: Key, kind: str, name: str) -> dict[int, Tensor]:
        by_rank = {owner: getattr(snapshot, kind) or {} for owner, snapshot in self._store.load(key).items()}
        return {owner: values[name] for owner, values in by_rank.items() if len(values.get(name, ()))}

    def whole(self, key: Key, kind: str, name: str) -> Tensor | None:
        """Flat. Where ranks hold the same elements, this rank's count. What no rank has is zero."""
        whole = None
        for owner, values in self.pieces(key, kind, name).items():
            numel, positions = self._places[owner, name]
            if whole is None or len(whole) != numel:
                whole = torch.zeros(numel, dtype=values.dtype, device="cpu")
            whole[slice(None) if positions is None else positions] = values.to(whole.dtype)
        return whole
