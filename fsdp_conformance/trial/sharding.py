"""Hands a model to the adapter, in the state and with the plan that a setup describes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_conformance.adapters.checks import check_sharded
from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Placement, Plan
from fsdp_conformance.oracle.policies import Clip
from fsdp_conformance.oracle.workload import Workload
from fsdp_conformance.spec.errors import HarnessError
from fsdp_conformance.trial.layout import Layout
from fsdp_conformance.trial.limits import optimizer_within_limits
from fsdp_conformance.trial.setup import Setup


def shard(
    adapter: Adapter, workload: Workload, setup: Setup, layout: Layout, device: torch.device
) -> Sharded:
    model: Any = workload.model
    if setup.broadcast and layout.place != 0 and setup.placement is not Placement.META:
        _spoil(model)
    if setup.placement is Placement.DEVICE:
        model.to(device)
    names = setup.unit_names(workload)
    setup.prepare(model)
    if layout.tensor_mesh is not None:
        model.parallelize(layout.tensor_mesh)
    if layout.context_mesh is not None:
        model.split_context(layout.context_mesh)
    experts = () if layout.expert_mesh is None else model.distribute_experts(layout.expert_mesh["expert"])
    units = {name: model.get_submodule(name) for name in names}
    if setup.compile:
        for unit in units.values():
            unit.compile(backend="aot_eager")
    plan = Plan(
        device=device,
        mesh=layout.mesh,
        units=tuple(dict.fromkeys((*experts, *units.values()))),
        wrapping=setup.wrapping,
        min_unit_numel=setup.units if isinstance(setup.units, int) else 0,
        reshard_after_forward=setup.reshard_after_forward,
        precision=setup.precision,
        unit_precision={units[name]: precision for name, precision in setup.unit_precision.items()},
        offload=setup.offload,
        placement=setup.placement,
        broadcast=setup.broadcast,
        clip=setup.clip,
        loss_scale=setup.loss_scale,
        forward_methods=setup.forward_methods,
        expert_units=tuple(experts),
        expert_mesh=None if layout.expert_mesh is None else layout.expert_mesh["expert_shard"],
    )
    return check_sharded(adapter, adapter.shard(model, plan, _optimizer_factory(adapter, setup, device)))


def _optimizer_factory(adapter: Adapter, setup: Setup, device: torch.device) -> OptimizerFactory:
    recipe = optimizer_within_limits(adapter, setup.optimizer)

    def make_optimizer(source: nn.Module | Iterable[tuple[str, nn.Parameter]], /) -> torch.optim.Optimizer:
        if not isinstance(source, nn.Module):
            if setup.placement is Placement.MOVED_AFTER or setup.cast or setup.after_wrap:
                raise HarnessError(
                    "the adapter claims 'late-changes', so pass make_optimizer the wrapped module"
                )
            named = list(source)
            if not all(isinstance(item, tuple) for item in named):
                raise HarnessError("pass make_optimizer the wrapped module, or its named_parameters()")
            return recipe(named)
        if setup.placement is Placement.MOVED_AFTER:
            source.to(device)
        if setup.cast is not None:
            source.to(setup.cast)
        if setup.after_wrap is not None:
            setup.after_wrap(source)
        return recipe(list(source.named_parameters()))

    return make_optimizer


@torch.no_grad()
def _spoil(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.add_(3)


class _Ordinary(Sharded):
    def full_state(self) -> Mapping[str, Tensor]:
        # An offloaded shard goes to the device first, as the mesh's backend may take nothing else.
        return {
            name: t.to(self.plan.device).full_tensor() if isinstance(t, DTensor) else t  # type: ignore[attr-defined]
            for name, t in self.module.state_dict().items()
        }

    def clip_grad_norm(self, clip: Clip) -> Tensor:
        module: Any = self.module
        return module.clip_grad_norm_(clip.max_norm, clip.norm_type)


class Direct(Adapter):
    """Trains whatever `wrap` returns as an ordinary module, past the run's adapter."""

    def __init__(self, wrap: Callable[[nn.Module], nn.Module]) -> None:
        self._wrap = wrap

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        wrapped = self._wrap(model)
        return _Ordinary(wrapped, make_optimizer(wrapped), plan)
