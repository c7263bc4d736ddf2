"""The choices of a program that are options and methods of PyTorch's two APIs."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Shard

from fsdp_conformance.adapters.namespace import Namespace
from fsdp_conformance.devices.collectives import all_gather_single, reduce_scatter_single
from fsdp_conformance.programs.factors import FULLY_SHARD
from fsdp_conformance.programs.program import Program
from fsdp_conformance.spec.errors import Mismatch
from fsdp_conformance.trial.drive import Drive
from fsdp_conformance.trial.drop_in import DropIn, FullyShard, Wrapper
from fsdp_conformance.trial.layout import further_mesh
from fsdp_conformance.trial.rank import Rank

#: value of `defer` -> the setter that gets `False` in all microbatches but the last
_DEFERRALS = {
    "reshard": "set_reshard_after_backward",
    "last_backward": "set_is_last_backward",
    "all_reduce": "set_requires_all_reduce",
}
_GATHERS = {"kept_storage": "set_keep_unsharded_storage", "current_stream": "set_unshard_in_current_stream"}
#: value of `checkpoint` -> the options for saving, and those for loading
_STATE_OPTIONS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "dcp_full": ({"full_state_dict": True}, {"full_state_dict": True}),
    "dcp_flat": ({"flatten_optimizer_state_dict": True}, {"flatten_optimizer_state_dict": True}),
    "dcp_broadcast": (
        {"full_state_dict": True, "cpu_offload": True},
        {"full_state_dict": True, "broadcast_from_rank0": True},
    ),
}


def drop_in(program: Program, rank: Rank) -> DropIn | None:
    name = program.api(rank.adapter.features)
    if not name:
        return None
    api: Any = Namespace(rank.adapter.api_modules)
    if name == FULLY_SHARD:
        lists = [("parts.0", "parts.1")] if program["group"] else []
        policy = {"param_dtype_override_fn": _keep_lone_elements} if program["dtype"] == "override" else {}
        keywords = _fully_shard_keywords(program, api, rank)
        return FullyShard(keywords, partial(_configure, program, api), lists, policy)
    return Wrapper(_wrapper_keywords(program, api), partial(_configure_wrapper, program))


def _keep_lone_elements(parameter: nn.Parameter) -> torch.dtype | None:
    """The model casts its lone parameter itself, so the result is the same within rounding."""
    return parameter.dtype if parameter.numel() == 1 else None


def _check_lone_element(extra: Any, _: object) -> None:
    if (dtype := extra.gain.dtype) != torch.float32:
        raise Mismatch(
            f"a parameter that param_dtype_override_fn keeps in float32 reached forward in {dtype}"
        )


def _fully_shard_keywords(program: Program, api: Any, rank: Rank) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if program["reshard"] in ("default", "pairs"):
        keywords["reshard_after_forward"] = 2 if program["reshard"] == "pairs" else None
    if program["placement"] == "columns":
        keywords["shard_placement_fn"] = lambda p: Shard(1) if p.dim() == 2 and p.shape[1] % 4 == 0 else None
    elif program["placement"] == "ragged":
        keywords["shard_placement_fn"] = lambda p: Shard(1) if p.dim() == 2 else None
    elif program["placement"] == "own_mesh":
        own = api.ShardPlacementResult(Shard(0), api.HSDPMeshInfo(further_mesh(rank, copies=2, own=2), 1, 0))
        keywords["shard_placement_fn"] = lambda p: own if p.dim() == 2 else None
    return keywords


class _Collective:
    """A user's own all-gather and reduce-scatter. What it allocates holds NaN."""

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.full((*size,), torch.nan if dtype.is_floating_point else 255, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any = None, async_op: bool = False
    ) -> Any:
        if op is None:
            return all_gather_single(output_tensor, input_tensor, group, async_op)
        return reduce_scatter_single(output_tensor, input_tensor, op, group, async_op)


def _units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "unshard")]


def _configure(program: Program, api: Any, model: Any) -> None:
    units = _units(model)
    data_parallel = program.world_size // (2 if program["mesh"] in ("subgroups", "tensor", "sequence") else 1)
    for index, unit in enumerate(units):
        if program["prefetch"] == "lists":
            unit.set_modules_to_forward_prefetch(units[index + 1 : index + 3])
            unit.set_modules_to_backward_prefetch(units[1:index][::-1][:2])
        if program["transport"] == "custom":
            unit.set_custom_all_gather(_Collective())
            unit.set_custom_reduce_scatter(_Collective())
        if program["transport"] == "all_reduce":
            unit.set_custom_all_reduce(dist.all_reduce)
        if program["transport"] == "hook":  # It undoes the larger divisor.
            unit.set_all_reduce_hook(lambda mean: mean.mul_(2))
        if program["transport"] == "hook" or program["reduction"] == "divide_factor":
            unit.set_gradient_divide_factor(data_parallel * (2.0 if program["transport"] == "hook" else 1.0))
        if program["reduction"] == "sums":
            unit.set_force_sum_reduction_for_comms(True)
    if program["transport"] == "native_copy":
        model.set_reduce_scatter_input_fn(api.reduce_scatter_input_fn_with_native_copy)
    if program["dtype"] == "override":
        model.parts[1].extra.register_forward_pre_hook(_check_lone_element)
    if program["dtype"] == "wide_gradients":
        for parameter in model.parts[1].parameters():
            parameter.grad_dtype = torch.float64
    if program["gather"]:
        getattr(model, _GATHERS[program["gather"]])(True)
    if program["defer"] == "finalize":
        model.set_manual_backward_finalization(True)
    if program["reduction"] == "buffers":
        model.set_reduce_scatter_max_input_buffers(3)
    elif program["reduction"] == "own_group":
        model.set_separate_reduce_scatter_group()
    elif program["reduction"] == "unused":
        model.set_reduce_scatter_unused_params(True)


def _wrapper_keywords(program: Program, api: Any) -> dict[str, Any]:
    keywords: dict[str, dict[str, Any]] = {
        "parameters=flat": {"use_orig_params": False},
        "prefetch=forward": {"forward_prefetch": True},
        "prefetch=late": {"backward_prefetch": api.BackwardPrefetch.BACKWARD_POST},
        "prefetch=none": {"backward_prefetch": None},
        "prefetch=unlimited": {"limit_all_gathers": False},
        "reshard=no_shard": {"sharding_strategy": api.ShardingStrategy.NO_SHARD},
    }
    return {key: value for name in program.choices for key, value in keywords.get(name, {}).items()}


def _configure_wrapper(program: Program, model: Any) -> None:
    def average(group: Any, gradient: Tensor, shard: Tensor | None = None) -> None:
        gradient.div_(group.size())
        if shard is None:
            dist.all_reduce(gradient, group=group)
        else:
            reduce_scatter_single(shard, gradient, group=group)

    if program["transport"] == "comm_hook":
        model.register_comm_hook(model.process_group, average)


@torch.no_grad()
def replace_parameters(program: Program, model: Any) -> None:
    """New objects with the same values, which an engine that goes on with the old ones never trains."""
    if program["edit"] == "assign":
        model.load_state_dict(
            {name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True
        )
        return
    for layer in (model.parts[2].mix, model.head):
        layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)


def before_microbatch(program: Program, model: Any, last: bool) -> None:
    if program["defer"] in _DEFERRALS:
        getattr(model, _DEFERRALS[program["defer"]])(last)
    if program["prefetch"] == "unshard":
        for handle in [unit.unshard(async_op=True) for unit in _units(model)[:3]][::2]:
            handle.wait()


def before_step(program: Program, model: Any) -> None:
    if program["prefetch"] == "event":
        model.set_post_optim_event(torch.accelerator.current_stream().record_event())


def save_by_state_dict(program: Program, drive: Drive) -> Callable[[Drive], object]:
    """Returns what loads it."""
    saving, loading = (StateDictOptions(**options) for options in _STATE_OPTIONS[program["checkpoint"]])
    weights, state = copy.deepcopy(
        get_state_dict(drive.sharded.module, drive.sharded.optimizer, options=saving)
    )

    def load(target: Drive) -> None:
        set_model_state_dict(target.sharded.module, weights, options=loading)
        set_optimizer_state_dict(target.sharded.module, target.sharded.optimizer, state, options=loading)

    return load
