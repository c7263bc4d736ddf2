"""A unit: the parameters that are gathered together, and whose gradients are reduced together."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import torch

from .config import UnitConfig
from .full import FullParameter
from .gather import Gather
from .reduce import Reduction, widest
from .shard import ShardedParameter, Slot
from .streams import SideStream

if TYPE_CHECKING:
    from .forward import ForwardPass
    from .schedule import Schedule


class Unit:
    """Knows how to gather, free and reduce its parameters; the two passes decide when.

    The full parameters stay in memory while the unit has users or keepers. A *user* is about to run
    the modules, which therefore see the full parameters. A *keeper* only saves a later gather.
    """

    # Shared by all units under one root, and set by `tree.py`.
    schedule: "Schedule"
    forward_pass: "ForwardPass"

    def __init__(self, slots: dict[ShardedParameter, list[Slot]], config: UnitConfig) -> None:
        self.name = ""
        self.config = config
        self.slots = slots
        self.shards = list(slots)
        self.fulls: list[FullParameter] = []
        self.buffer_dtypes: list[tuple[Slot, torch.dtype]] = []  # As they were before the policy's cast.
        self.syncs_gradients = True
        self.is_current = not slots  # Whether the full parameters hold the shards' present values.
        self._is_exposed = False
        self._users: set[Hashable] = set()
        self.keepers: set[Hashable] = set()
        self._unreduced: set[ShardedParameter] = set()

    @property
    def is_offloaded(self) -> bool:
        return bool(self.shards) and self.shards[0].param.device != self.config.device

    def start_gather(self, stream: SideStream) -> Gather:
        params = [shard.param for shard in self.shards]
        if any(param.is_meta for param in params):
            raise RuntimeError(
                "Some parameters are still on the meta device. Pass param_init_fn, or call "
                "to_empty(device=...) and load a state."
            )
        return Gather(params, [shard.layout for shard in self.shards], self._compute_dtypes(), stream)

    def finish_gather(self, gather: Gather) -> None:
        dtypes = self._compute_dtypes()
        if dtypes != [full.grid.dtype for full in self.fulls]:  # The first gather, or the first after a cast.
            pairs = zip(self.shards, dtypes, strict=True)
            self.fulls = [FullParameter(shard, self.slots[shard], dtype) for shard, dtype in pairs]
        for full in self.fulls:
            full.allocate()
        gather.copy_out([full.grid for full in self.fulls])
        self.is_current = True

    def _compute_dtypes(self) -> list[torch.dtype]:
        wanted = self.config.precision.param_dtype
        dtypes = [shard.param.dtype for shard in self.shards]
        return [wanted if wanted and dtype.is_floating_point else dtype for dtype in dtypes]

    def acquire(self, user: Hashable) -> None:
        """Put the full parameters into the modules until `release(user)`."""
        self._users.add(user)
        if not self.is_current:
            self.schedule.gather(self)
        if not self._is_exposed:
            self._is_exposed = True
            for full in self.fulls:
                full.expose()

    def release(self, holder: Hashable) -> None:
        """Forget a user or keeper, and free the full parameters if it was the last."""
        self._users.discard(holder)
        self.keepers.discard(holder)
        self._tidy()

    def release_keepers(self, *, but: Hashable = None) -> None:
        self.keepers &= {but}
        self._tidy()

    def reset(self, *, keeper: Hashable = None) -> None:
        """Forget all but `keeper`, and gather afresh next time: the shards may be about to change."""
        self._users.clear()
        self.release_keepers(but=keeper)
        self.is_current = not self.shards

    def _tidy(self) -> None:
        if self._users:
            return
        if self._is_exposed:
            self._is_exposed = False
            for full in self.fulls:
                full.hide()
        if not self.keepers:
            self.is_current = not self.shards
            for full in self.fulls:
                full.free()

    @property
    def has_gradients_to_collect(self) -> bool:
        owes = self.syncs_gradients and bool(self._unreduced)
        return owes or any(full.param.grad is not None for full in self.fulls)

    @torch.no_grad()
    def collect_gradients(self) -> None:
        """Take the gradients off the full parameters, and reduce them or keep them for a later sync."""
        # What takes part must not depend on what this rank happened to use.
        self._unreduced.update(full.shard for full in self.fulls if full.param.requires_grad)
        fulls = [full for full in self.fulls if full.shard in self._unreduced]
        if not fulls:
            return
        dtype = self.config.precision.reduce_dtype or widest(full.grid.dtype for full in fulls)
        if self.syncs_gradients:
            self._reduce(fulls, dtype)
            return
        for full in fulls:
            if (grad := full.take_grad(dtype)) is not None:
                full.shard.keep_unsynced(grad.to(dtype))

    def _reduce(self, fulls: list[FullParameter], dtype: torch.dtype) -> None:
        members = [index for index, shard in enumerate(self.shards) if shard in self._unreduced]
        self._unreduced.clear()
        self.schedule.confirm(self, f"reduce the gradients {members} of")
        self.schedule.finish_reduction()  # One at a time, or memory would grow with depth.
        shards = [full.shard for full in fulls]
        reduction = Reduction(shards, [full.take_grad(dtype) for full in fulls], dtype, self.config)
        self.schedule.start_reduction(reduction)

    def discard_gradients(self) -> None:
        """Drop what an interrupted backward left on the full parameters."""
        for full in self.fulls:
            full.param.grad = None
