"""A unit: the parameters that are gathered together, and whose gradients are reduced together."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from .config import UnitConfig
from .extensions import ExtendedParameter, is_extended
from .full import FullParameter
from .gather import Band, Gather
from .reduce import Reduction, widest
from .shard import ShardedParameter, Slot
from .streams import SideStream
from .topology import Topology

#: Holds a unit from one pass to the next, for as long as its shards do not change.
CARRIED = "carried"


class Unit:
    """Knows how to gather, free and reduce its parameters; the schedule and the two passes decide when.

    The full parameters stay in memory while the unit has users or keepers. A *user* is about to run
    the modules, which therefore see the full parameters. A *keeper* only saves a later gather.
    """

    def __init__(
        self, slots: dict[ShardedParameter, list[Slot]], config: UnitConfig, members: int = 1
    ) -> None:
        self.name = ""
        self.config = config
        self.slots = slots
        self.shards = list(slots)
        self.members = members  # The number of modules whose calls belong to it.
        self.fulls: list[FullParameter] = []
        self.buffer_dtypes: list[tuple[Slot, torch.dtype]] = []  # As they were before the policy's cast.
        self.uncast: set[ShardedParameter | None] = set()  # The policy exempts these from its dtype.
        self.syncs_gradients = True
        self.syncs_replicas = True
        self.prefetch_in_forward: list[Unit] = []
        self.prefetch_in_backward: list[Unit] = []
        # Each topology that has some of the shards, with this unit's own choices of transport.
        self.routes = {shard.layout.topology: shard.layout.topology for shard in slots}
        self.is_current = not slots  # Whether the full parameters hold the shards' present values.
        self._is_exposed = False
        self._users: set[Hashable] = set()
        self.keepers: set[Hashable] = set()
        self._unreduced: set[ShardedParameter] = set()
        self._halfway: set[ShardedParameter] = set()  # Reduced, but not yet over the replicas.
        self._carried_versions: object = None

    @property
    def is_offloaded(self) -> bool:
        return bool(self.shards) and self.shards[0].param.device != self.config.device

    def reroute(self, **transport: Any) -> None:
        self.routes = {key: replace(route, **transport) for key, route in self.routes.items()}

    def separate_reductions(self, enable: bool) -> None:
        for key, route in self.routes.items():
            group = route.derived_group(route.shard_size) if enable and route.shard_group else None
            self.routes[key] = replace(route, reduce_group=group)

    def versions(self) -> object:
        """Changes when a shard is written or replaced."""
        return [(id(shard.param), shard.param._version) for shard in self.shards]

    def adopt_replacements(self) -> None:
        for shard in self.shards:
            shard.adopt_replacement()

    def start_gather(self, stream: SideStream) -> Gather:
        self.adopt_replacements()
        if any(shard.param.is_meta for shard in self.shards):
            raise RuntimeError(
                "FSDP parameters should be materialized from meta device before training, but some are still "
                "on the meta device. Pass param_init_fn, or call to_empty(device=...) and load a state."
            )
        kinds = [ExtendedParameter if is_extended(shard) else FullParameter for shard in self.shards]
        wanted = list(zip(kinds, self._compute_dtypes(), strict=True))
        if wanted != [
            (type(full), full.dtype) for full in self.fulls
        ]:  # The first gather, or one after a cast.
            pairs = zip(self.shards, wanted, strict=True)
            self.fulls = [kind(shard, self.slots[shard], dtype) for shard, (kind, dtype) in pairs]
        if ExtendedParameter in kinds or any(shard.layout.is_ragged for shard in self.shards):
            stream.start_next_after(None)  # What they send is computed now.
        params = [shard.local for shard in self.shards]
        return Gather(self._bands(params), stream, self.config.packs_on_compute_stream)

    def _bands(self, params: list[torch.Tensor]) -> list[Band]:
        pairs = zip(self.fulls, params, strict=True)
        return [
            band
            for full, param in pairs
            for band in full.bands(param, self.routes[full.shard.layout.topology])
        ]

    def finish_gather(self, gather: Gather) -> None:
        gather.copy_out([target for full in self.fulls for target in full.allocate()])
        for full in self.fulls:
            full.finish()
        self.is_current = True

    def _compute_dtypes(self) -> list[torch.dtype]:
        wanted = self.config.precision.param_dtype
        dtypes = [shard.param.dtype for shard in self.shards]
        cast = [wanted if wanted and dtype.is_floating_point else dtype for dtype in dtypes]
        return [s.param.dtype if s in self.uncast else d for s, d in zip(self.shards, cast, strict=True)]

    def add_user(self, user: Hashable) -> None:
        """Put the gathered parameters into the modules until `release(user)`."""
        self._users.add(user)
        if not self._is_exposed:
            self._is_exposed = True
            for full in self.fulls:
                full.expose()

    def carry(self) -> None:
        """Let the next forward find the full parameters gathered."""
        self._carried_versions = self.versions()
        self.keepers.add(CARRIED)

    def keep_slices(self) -> None:
        """Before the full parameters are freed, keep what `config.reshard_to` asks for."""
        for full in self.fulls:
            route = self.routes[full.shard.layout.topology]
            if self.config.reshard_to is not None and self.config.reshard_to < route.shard_size:
                full.keep_slice(route.among_neighbours(self.config.reshard_to))

    def release(self, holder: Hashable) -> None:
        """Forget a user or keeper, and free the full parameters if it was the last."""
        self._users.discard(holder)
        self.keepers.discard(holder)
        self._tidy()

    def release_keepers(self, *, but: Hashable = None) -> None:
        self.keepers &= {but}
        self._tidy()

    def reset(self, *, keeper: Hashable = None, carrying: bool = False) -> None:
        """Forget all but `keeper`, and gather afresh next time: the shards may be about to change."""
        for full in self.fulls:
            full.drop_slice()
        if carrying and CARRIED in self.keepers and self._carried_versions == self.versions():
            self._users &= {CARRIED}
            self.keepers &= {CARRIED, keeper}
            self._tidy()
            return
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
            for full in () if self.config.keeps_storage else self.fulls:
                full.free()

    @property
    def has_gradients_to_collect(self) -> bool:
        owes = self.syncs_gradients and bool(self._unreduced or (self.syncs_replicas and self._halfway))
        return owes or any(full.param.grad is not None for full in self.fulls)

    def owe_gradients(self) -> list[int]:
        """The positions of the parameters that the next reduction covers."""
        # What takes part must not depend on what this rank happened to use.
        self._unreduced.update(full.shard for full in self.fulls if full.param.requires_grad)
        self._unreduced.update(self._halfway)
        return [index for index, shard in enumerate(self.shards) if shard in self._unreduced]

    def _owing(self) -> tuple[list[FullParameter], torch.dtype]:
        fulls = [full for full in self.fulls if full.shard in self._unreduced]
        return fulls, self.config.precision.reduce_dtype or widest(full.grad_dtype for full in fulls)

    def keep_gradients(self) -> None:
        """Take the gradients off the full parameters, and keep them for a later sync."""
        fulls, dtype = self._owing()
        for full in fulls:
            if (grad := full.take_grad(dtype)) is not None:
                full.shard.keep_unsynced(grad.to(dtype))

    def pack_gradients(self) -> list[Reduction]:
        """Take the gradients off the full parameters, into one reduction for each topology."""
        owing, dtype = self._owing()
        self._unreduced.clear()
        self._halfway.clear()
        reductions = []
        for route in self.routes.values():
            if fulls := [full for full in owing if full.shard.layout.topology == route]:
                reductions.append(self._pack(fulls, dtype, route))
        return reductions

    def _pack(self, fulls: list[FullParameter], dtype: torch.dtype, route: Topology) -> Reduction:
        shards = [full.shard for full in fulls]
        is_partial = route.replicate_group is not None and not self.syncs_replicas
        if is_partial:
            self._halfway.update(shards)
        grads = [full.take_grad(dtype) for full in fulls]
        return Reduction(shards, grads, dtype, self.config, route, is_partial=is_partial)

    def discard_gradients(self) -> None:
        """Drop what an interrupted backward left on the full parameters."""
        for full in self.fulls:
            full.param.grad = None
