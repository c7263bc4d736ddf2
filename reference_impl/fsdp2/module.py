"""The methods that `fully_shard` gives a module. `UnitConfig` explains most of the settings."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from ..core.forward import run_forward
from ..core.module import ShardedModule
from ..core.releases import RESET_DROPS_GRADIENTS
from ..core.schedule import Schedule
from ..core.tree import settle, units_in
from ..core.unit import CARRIED, Unit


class UnshardHandle:
    def __init__(self, schedule: Schedule, unit: Unit) -> None:
        self._pending = [(schedule, unit)]

    def wait(self) -> None:
        """Put the full parameters into the module."""
        while self._pending:
            schedule, unit = self._pending.pop()
            schedule.acquire(unit, CARRIED)
            unit.carry()
            schedule.protect_host_shards()


class GradientReductionHandle:
    def __init__(self, schedule: Schedule) -> None:
        self._pending = [schedule]
        schedule.unawaited = self

    def wait(self) -> None:
        """Add the reduced gradients to the shards'."""
        for schedule in self._pending:
            if schedule.unawaited is not self:
                raise RuntimeError("reset_iter_state has dropped the gradients that this handle stood for")
            schedule.unawaited = None
            schedule.finish_reductions()
            schedule.run_gradient_hooks()
        self._pending = []


class FSDPModule(ShardedModule):
    """The class that `fully_shard` mixes into a module's own. Its parameters and its state are DTensors."""

    _unsharded_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A container builds its slices by calling its own class, and a slice is not a unit.
        return cls._unsharded_class(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise AssertionError("FSDP does not support deepcopy. Copy the state dict into a new module instead.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The user's forward hooks run inside, so they see the full parameters."""
        return run_forward(self, super().__call__, args, kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        settle(self)
        return super().state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        result = super().load_state_dict(state_dict, strict, assign)
        settle(self)  # Adopts what `assign` has put into the modules.
        return result

    def _load_from_state_dict(self, *args: Any) -> None:
        self._fsdp_forward_pass.settle()
        super()._load_from_state_dict(*args)

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather this unit's parameters, until `reshard()` or the end of its next forward. Collective."""
        schedule, unit = self._fsdp_forward_pass.schedule, self._fsdp_unit
        if not self._fsdp_forward_pass.is_running:
            unit.reset(carrying=True)
        schedule.start_gather(unit)
        handle = UnshardHandle(schedule, unit)
        if async_op:
            return handle
        handle.wait()
        return None

    def reshard(self) -> None:
        """Free this unit's full parameters, unless it is running."""
        self._fsdp_unit.release(CARRIED)
        self._fsdp_unit.release_keepers()

    def reset_iter_state(self) -> None:
        """Forget a forward or backward that was cut short. The next forward would do so too."""
        schedule = self._schedule_of_root("reset_iter_state")
        settle(self)
        if RESET_DROPS_GRADIENTS or schedule.unawaited is not None:
            schedule.abandon()
            for shard in (shard for unit in schedule.units for shard in unit.shards):
                shard.param.grad = shard.partial_sum = None

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """With `True`, no backward is the last one: gradients are complete only after `finalize_backward`."""
        schedule = self._schedule_of_root("set_manual_backward_finalization")
        if enabled != schedule.finalizes_manually and not schedule.is_finalized:
            raise RuntimeError("set_manual_backward_finalization cannot change mode after backward starts")
        schedule.finalizes_manually = enabled

    def finalize_backward(self, *, async_op: bool = False) -> GradientReductionHandle | None:
        """Reduce and reshard as the settings now say. Collective."""
        schedule = self._schedule_of_root("finalize_backward")
        if schedule.unawaited is not None:
            raise RuntimeError("Call wait() on the last handle before calling finalize_backward again")
        if self._fsdp_forward_pass.has_run and not schedule.finalizes_manually:
            raise RuntimeError("Call set_manual_backward_finalization(True) before the forward")
        self._fsdp_forward_pass.backward_pass.finalize()
        reduction = GradientReductionHandle(schedule)
        if not async_op:
            reduction.wait()
        return reduction if async_op else None

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        for unit in self._units(recurse):
            unit.config.keeps_storage = keep

    def set_unshard_in_current_stream(self, unshard_in_current_stream: bool, *, recurse: bool = True) -> None:
        """Only the collective itself still runs on another stream."""
        for unit in self._units(recurse):
            unit.config.packs_on_compute_stream = unshard_in_current_stream

    def get_all_gather_copy_in_stream(self) -> torch.Stream:
        if not self._fsdp_forward_pass.has_run:
            raise RuntimeError("The streams belong to the root. Call this after its first forward.")
        return self._fsdp_forward_pass.schedule.streams.gather.stream

    def set_reduce_scatter_input_fn(self, fn: Callable[..., Any] | None, /, *, recurse: bool = True) -> None:
        for unit in self._units(recurse):
            unit.config.prepare_reduce_input = fn

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """With `False`, backward adds to each rank's own full gradients and sends none of them."""
        for unit in self._units(recurse):
            unit.syncs_gradients = unit.syncs_replicas = requires_gradient_sync

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward should be a bool, got {type(reshard_after_forward)}")
        for unit in self._units(recurse):
            unit.config.reshard_after_forward, unit.config.reshard_to = reshard_after_forward, None

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        for unit in self._units(recurse):
            unit.config.reshard_after_backward = reshard_after_backward

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        self._fsdp_unit.config.unshard_in_backward = unshard_in_backward

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """With `False`, backward returns while its last reductions are still on their way."""
        self._fsdp_forward_pass.schedule.is_last_backward = is_last_backward

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """With `False`, gradients are summed over the shard group, and over the replicas only later."""
        for unit in self._units(recurse):
            unit.syncs_replicas = requires_all_reduce

    def set_modules_to_forward_prefetch(self, modules: list["FSDPModule"]) -> None:
        self._fsdp_unit.prefetch_in_forward = [module._fsdp_unit for module in check_sharded(modules)]

    def set_modules_to_backward_prefetch(self, modules: list["FSDPModule"]) -> None:
        self._fsdp_unit.prefetch_in_backward = [module._fsdp_unit for module in check_sharded(modules)]

    def set_post_optim_event(self, event: torch.Event) -> None:
        """The next gather waits for this event, and not for all that was issued before it."""
        self._fsdp_forward_pass.schedule.streams.gather.start_next_after(event)

    def set_custom_all_gather(self, comm: Any) -> None:
        self._unit_of_one_mesh("set_custom_all_gather").reroute(gather_comm=comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        self._unit_of_one_mesh("set_custom_reduce_scatter").reroute(reduce_comm=comm)

    def set_custom_all_reduce(self, comm: Any) -> None:
        unit = self._unit_of_one_mesh("set_custom_all_reduce")
        if any(route.replicate_group is None for route in unit.routes):
            raise ValueError("set_custom_all_reduce requires a mesh with replicas, as for HSDP")
        unit.reroute(replica_comm=comm)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: torch.Stream | None = None
    ) -> None:
        config = self._unit_of_one_mesh("set_all_reduce_hook").config
        if stream is not None and config.topology.replicate_group is not None:
            raise ValueError("stream cannot be set when using native HSDP")
        config.after_reduce, config.after_reduce_stream = hook, stream

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide this unit's summed gradients by `factor`, in place of the number of ranks."""
        self._fsdp_unit.config.gradient_divisor = factor

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        self.set_gradient_divide_factor(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Always met: the engine's collectives sum, and it divides afterwards."""

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        for unit in self._units(recurse):
            unit.config.zeros_for_unused = reduce_scatter_unused_params

    def set_reduce_scatter_max_input_buffers(self, max_input_buffers: int, *, recurse: bool = True) -> None:
        if type(max_input_buffers) is not int:
            raise TypeError(f"max_input_buffers must be an int, got {type(max_input_buffers).__name__}")
        if max_input_buffers < 1:
            raise ValueError(f"max_input_buffers must be a positive int, got {max_input_buffers}")
        for unit in self._units(recurse):
            unit.config.reductions_in_flight = max_input_buffers

    def set_separate_reduce_scatter_group(self, enable: bool = True, *, recurse: bool = True) -> None:
        """Reduce on another process group than the gathers', so that the two can overlap. Collective."""
        for unit in self._units(recurse):
            unit.separate_reductions(enable)

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        if any(route.gather_comm or route.reduce_comm for route in self._fsdp_unit.routes.values()):
            raise AssertionError("cannot call set_allocate_memory_from_process_group() when a comm is custom")
        self._fsdp_unit.reroute(allocates_in_group=enable)

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        raise NotImplementedError(
            "The reference engine has no symmetric memory, which needs NCCL on linked GPUs. Leave this call "
            "out, or pass collectives that use it to set_custom_all_gather and set_custom_reduce_scatter."
        )

    def _units(self, recurse: bool) -> list[Unit]:
        return units_in(self) if recurse else [self._fsdp_unit]

    def _schedule_of_root(self, method: str) -> Schedule:
        schedule = self._fsdp_forward_pass.schedule
        if schedule.units[0] is not self._fsdp_unit:
            raise RuntimeError(f"{method} must be called on the root FSDP module")
        return schedule

    def _unit_of_one_mesh(self, method: str) -> Unit:
        if len(self._fsdp_unit.routes) > 1:
            raise ValueError(
                f"{method} is not supported with multiple param groups: the unit has several meshes"
            )
        return self._fsdp_unit


def check_sharded(modules: list[FSDPModule]) -> list[FSDPModule]:
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ValueError(f"Expects FSDPModule but got {type(module)}. Apply fully_shard to it first.")
    return modules
