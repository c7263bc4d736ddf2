"""One rank of a large cluster, which trains a model of real size in sim's dataless mode."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_conformance import sim
from fsdp_conformance.adapters.checks import check_sharded
from fsdp_conformance.adapters.interface import RankContext, Sharded
from fsdp_conformance.adapters.plan import Placement, Plan
from fsdp_conformance.observe.records import Collective
from fsdp_conformance.oracle.optimizers import MOMENTUM_SGD
from fsdp_conformance.sim.dataless.ledger import record_memory
from fsdp_conformance.spec.errors import NotRun
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.trial.global_state import groups_held
from fsdp_conformance.trial.rank import Rank

_BACKEND = f"cpu:gloo,{sim.DEVICE_TYPE}:{sim.BACKEND}"
#: So few that activations are nothing beside a unit.
_TOKENS = 4


@dataclass
class Usage:
    """What a rank needed for a while.

    Attributes:
        device_peak: The most bytes on the device.
        host_peak: The most bytes that tensors took on the host.
        collectives: Those that it issued.
    """

    device_peak: int = 0
    host_peak: int = 0
    collectives: list[Collective] = field(default_factory=list)


class FullSizeRank:
    """Turns this process into one rank of many. That cannot be undone, so use it with `fresh_process`.

    Args:
        context: The case's `self.context`.
        shards: Over how many ranks each parameter is split.
        replicas: How many copies of each shard there are.
        is_last: Play the last rank, and not the first.
    """

    def __init__(self, context: Rank, shards: int, replicas: int = 1, *, is_last: bool = False) -> None:
        context.require(Feature.META_INIT, *[Feature.HYBRID] * (replicas > 1))
        if why := sim.unavailable_reason():
            raise NotRun(f"full sizes need the sim device: {why}")
        sim.drop_data()
        torch.autograd.set_multithreading_enabled(False)  # or tensors are freed a moment late
        self._context, self._shards, world_size = context, shards, shards * replicas
        self._device = torch.device(sim.DEVICE_TYPE, torch.accelerator.current_device_index())
        rank = world_size - 1 if is_last else 0
        dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=rank, world_size=world_size)
        sizes = {"replicate": replicas, "shard": shards} if replicas > 1 else {"shard": shards}
        self._mesh = init_device_mesh(sim.DEVICE_TYPE, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        context.adapter.setup(RankContext(rank, world_size, 0, self._device, _BACKEND))

    def shard(self, model: nn.Sequential) -> Sharded:
        """Has the adapter shard a model on the meta device, with each of its modules as a unit."""
        plan = Plan(self._device, self._mesh, tuple(model), placement=Placement.META)
        adapter = self._context.adapter

        def make_optimizer(source: nn.Module, /) -> torch.optim.Optimizer:
            return MOMENTUM_SGD(list(source.named_parameters() if isinstance(source, nn.Module) else source))

        return check_sharded(adapter, adapter.shard(model, plan, make_optimizer))  # type: ignore[arg-type]

    def train(self, sharded: Sharded) -> None:
        """One step on a few token ids."""
        with sharded.microbatch(last=True, sync=True):
            output: Tensor = sharded(torch.arange(_TOKENS, device=self._device))
            sharded.backward(output.sum())
        sharded.step()
        sharded.zero_grad()

    def save(self, sharded: Sharded) -> None:
        """Writes a sharded checkpoint, which holds no weights."""
        self._context.require(Feature.SHARDED_CHECKPOINT)
        folder = Path(self._context.job.folder, f"checkpoint-{self._context.index}")
        folder.mkdir(parents=True)
        sharded.save(folder)

    def padded_bytes(self, module: nn.Module) -> int:
        """The size of its parameters if each is lengthened until all ranks have as many rows."""
        rows = [(len(each), each.nbytes // len(each)) for each in module.parameters()]
        return sum(math.ceil(count / self._shards) * self._shards * size for count, size in rows)

    def groups(self) -> int:
        """How many process groups this rank is a member of."""
        return groups_held()

    @contextmanager
    def measure(self) -> Iterator[Usage]:
        """Yields a `Usage` that is filled in when the context ends."""
        usage = Usage()
        torch.accelerator.reset_peak_memory_stats()
        with self._context.trace.window() as usage.collectives, record_memory() as ledger:
            yield usage
        usage.device_peak = torch.accelerator.max_memory_allocated()
        usage.host_peak = max(entry.host_bytes for entry in ledger.entries)
