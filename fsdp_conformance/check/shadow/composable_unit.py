"""A unit of the stand-in for FSDP2, and the private state of FSDP2 that libraries reach for."""

from typing import Any

import torch
from torch import nn

from fsdp_conformance.check.shadow import api
from fsdp_conformance.check.shadow import unit as units
from fsdp_conformance.check.shadow.unit import Unit, Weight
from fsdp_conformance.observe.memory import local_piece

#: The attribute under which a module has its unit.
ATTRIBUTE = "_shadow_unit"


class ComposableUnit(Unit):
    def __init__(
        self, weights: list[Weight], device: torch.device, policy: Any, reshards_after_forward: bool | None
    ) -> None:
        super().__init__(weights, device)
        self.policy, self.reshards_after_forward = policy, reshards_after_forward
        self.reshards_after_backward = True
        #: The units under the same root, with the root first. The first forward decides.
        self.family: list[ComposableUnit] = []
        self.state = FSDPState(self)
        self._was_working = self._outlasts_backward = False

    @property
    def is_root(self) -> bool:
        return self.family[:1] == [self]

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self.family:
            family = units_of(module, recurse=True)
            for member in family:
                member.family = family
        inputs = units.move((args, kwargs), self.device) if self.is_root else (args, kwargs)
        self._refuse_stale_weights()
        self.use_working()
        return units.cast(inputs, self.policy.param_dtype) if self.policy.cast_forward_inputs else inputs

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        reshards = not self.is_root if self.reshards_after_forward is None else self.reshards_after_forward
        if reshards and torch._C._current_graph_task_id() == -1:
            self.reshard()
        return units.cast(output, self.policy.output_dtype)

    def reshard(self, *_: Any) -> None:
        self._outlasts_backward = False
        self.use_resting()

    def _refuse_stale_weights(self) -> None:
        """FSDP2 would go on with the copy from before the step. The engine is not to blame for that."""
        for weight in self.weights if self._outlasts_backward else ():
            if weight.shown is not weight.working and not torch.equal(
                local_piece(weight.working), weight.values_for_forward(self.device)
            ):
                api.refuse(
                    "after `set_reshard_after_backward(False)` the script steps and does not reshard, so its "
                    "next forward uses the weights from before the step"
                )

    def begin_backward(self) -> None:
        self._was_working = any(weight.shown is weight.working for weight in self.weights)
        self.use_working()

    def finish_backward(self, took_part: set[Unit]) -> None:
        """A backward through any unit of a root ends for all of them."""
        if self in took_part or not took_part.isdisjoint(self.family):
            self.end_backward()
        elif not self._was_working:
            self.use_resting()

    @torch.no_grad()
    def end_backward(self) -> None:
        self.take_gradients()
        if any(weight.unreduced is not None for weight in self.weights):
            self.reduce()
        if self.reshards_after_backward:
            self.reshard()
        else:
            self._outlasts_backward = self.has_run


def units_of(module: nn.Module, *, recurse: bool) -> list[ComposableUnit]:
    modules = module.modules() if recurse else [module]
    return list(dict.fromkeys(vars(each)[ATTRIBUTE] for each in modules if ATTRIBUTE in vars(each)))


class FSDPParamGroup(api.Private):
    def post_backward(self) -> None:
        self._unit.end_backward()

    def reshard(self) -> None:
        self._unit.reshard()


class FSDPStateContext(api.Private):
    @property
    def all_states(self) -> list["FSDPState"]:
        return [member.state for member in self._unit.family]


class FSDPState(api.Private):
    """Pipeline schedules, in PyTorch and OLMo-core, reduce through it after their last microbatch."""

    @property
    def _is_root(self) -> bool | None:
        return self._unit.is_root if self._unit.family else None

    @property
    def _mp_policy(self) -> Any:
        return self._unit.policy

    @property
    def _comm_ctx(self) -> object:
        """Pipeline schedules only ask whether two stages share one."""
        return self._unit

    @property
    def _state_ctx(self) -> FSDPStateContext:
        return FSDPStateContext(self._unit)

    @property
    def _fsdp_param_group(self) -> FSDPParamGroup | None:
        return FSDPParamGroup(self._unit) if self._unit.weights else None

    @property
    def _fsdp_param_groups(self) -> list[FSDPParamGroup]:
        return [FSDPParamGroup(self._unit)] if self._unit.weights else []

    @property
    def _modules_to_run_forward(self) -> set[nn.Module]:
        """Each module of a group finishes its own forward here, so none is ever awaited."""
        return set()

    def _root_post_backward_final_callback(self) -> None:
        for member in self._unit.family:
            member.end_backward()
