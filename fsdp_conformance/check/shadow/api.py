"""Holds the stand-ins to the installed release's FSDP1 and FSDP2, so that nothing is silently ignored.

Each method, parameter and field of a policy has its effect in a stand-in, or is in `TUNING`, or is refused.
What a newer release adds is in none of our lists, and so is refused when a script uses it.
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from fsdp_conformance.check.rank.layout import CannotFollow

#: These change speed or memory, and no value.
TUNING = frozenset(
    {
        "FullyShardedDataParallel.__init__(backward_prefetch)",
        "FullyShardedDataParallel.__init__(forward_prefetch)",
        "FullyShardedDataParallel.__init__(limit_all_gathers)",
        "FullyShardedDataParallel.sharded_optim_state_dict(group)",
        "FullyShardedDataParallel._wait_unshard_streams_on_current_stream",
        "FullyShardedDataParallel._unshard",
        "FSDPModule.set_allocate_memory_from_process_group_for_comm",
        "FSDPModule.set_force_sum_reduction_for_comms",
        "FSDPModule.set_is_last_backward",
        "FSDPModule.set_keep_unsharded_storage",
        "FSDPModule.set_manual_backward_finalization",
        "FSDPModule.set_modules_to_backward_prefetch",
        "FSDPModule.set_modules_to_forward_prefetch",
        "FSDPModule.set_post_optim_event",
        "FSDPModule.set_reduce_scatter_max_input_buffers",
        "FSDPModule.set_separate_reduce_scatter_group",
        "FSDPModule.set_symm_mem_for_comm",
        "FSDPModule.set_unshard_in_backward",
        "FSDPModule.set_unshard_in_current_stream",
        "FSDPModule._set_unshard_async_op",
        "share_comm_ctx",
        "CPUOffloadPolicy.pin_memory",
        "BackwardPrefetch.BACKWARD_PRE",
        "BackwardPrefetch.BACKWARD_POST",
        # FSDP1 goes by whether it has a mesh, whatever these say.
        "ShardedStateDictConfig._use_dtensor",
        "ShardedOptimStateDictConfig._use_dtensor",
    }
)

#: These can change values in a way that needs shards. The reason completes "because ...".
REFUSED = {
    "FSDPModule.set_all_reduce_hook": "an all-reduce hook is given shards, which the shadow does not have",
    "FSDPModule.set_custom_all_gather": "a custom all-gather is given shards, which the shadow does not have",
    "FSDPModule.set_custom_all_reduce": "a custom all-reduce is given shards, which the shadow does not have",
    "FSDPModule.set_custom_reduce_scatter": (
        "a custom reduce-scatter returns shards, which the shadow does not have"
    ),
}

#: The fields of policies, and the members of enumerations, that the stand-ins give their effect.
FOLLOWED = {
    "MixedPrecision": (
        "param_dtype",
        "reduce_dtype",
        "buffer_dtype",
        "keep_low_precision_grads",
        "cast_forward_inputs",
        "cast_root_forward_inputs",
        "_module_classes_to_ignore",
    ),
    "CPUOffload": ("offload_params",),
    "ShardingStrategy": ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2"),
    "StateDictType": ("FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT"),
    "StateDictSettings": ("state_dict_type", "state_dict_config", "optim_state_dict_config"),
    "StateDictConfig": ("offload_to_cpu",),
    "FullStateDictConfig": ("offload_to_cpu", "rank0_only"),
    "ShardedStateDictConfig": ("offload_to_cpu",),
    "LocalStateDictConfig": ("offload_to_cpu",),
    "OptimStateDictConfig": ("offload_to_cpu",),
    "FullOptimStateDictConfig": ("offload_to_cpu", "rank0_only"),
    "ShardedOptimStateDictConfig": ("offload_to_cpu",),
    "LocalOptimStateDictConfig": ("offload_to_cpu",),
    "OptimStateKeyType": ("PARAM_NAME", "PARAM_ID"),
    "MixedPrecisionPolicy": (
        "param_dtype",
        "reduce_dtype",
        "output_dtype",
        "cast_forward_inputs",
        "param_dtype_override_fn",
    ),
    "OffloadPolicy": (),
    "CPUOffloadPolicy": (),
    "DataParallelMeshDims": ("shard", "replicate"),
    "ShardPlacementResult": ("placement", "mesh_info"),
}

_refusals: list[str] = []


def refuse(why: str) -> NoReturn:
    _refusals.append(why)
    raise CannotFollow(why)


def first_refusal() -> str:
    """A script that caught a refusal has left the path of its first run, and must not be blamed for that."""
    return _refusals[0] if _refusals else ""


def refuse_unknown(name: str) -> NoReturn:
    refuse(REFUSED.get(name, f"the script uses `{name}`, which the shadow's stand-in for FSDP does not have"))


class Private:
    """Stands in for PyTorch's private class of the same name. What it lacks is refused, read or set."""

    _unit: Any

    def __init__(self, unit: Any) -> None:
        vars(self)["_unit"] = unit

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        refuse_unknown(f"{type(self).__name__}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_unknown(f"{type(self).__name__}.{name}")


def check_fields(value: Any) -> None:
    """Refuses one of PyTorch's policies that asks for something that the stand-ins do not know."""
    kinds = (kind for kind in type(value).__mro__ if kind.__module__.startswith("torch.distributed.fsdp"))
    kind = next(kinds, None)
    if kind is None or not (dataclasses.is_dataclass(kind) or isinstance(value, enum.Enum)):
        return
    if kind.__name__ not in FOLLOWED:
        refuse_unknown(kind.__name__)
    if isinstance(value, enum.Enum):
        chosen = [value.name]
    else:
        chosen = [f.name for f in dataclasses.fields(kind) if getattr(value, f.name) is not f.default]
    for name in chosen:
        if name not in FOLLOWED[kind.__name__] and f"{kind.__name__}.{name}" not in TUNING:
            refuse_unknown(f"{kind.__name__}.{name}")


def held_function(name: str, real: Any, stand_in: Any, also_takes: Collection[str] = ()) -> Any:
    """`stand_in` behind the signature and the defaults of `real`. It gets its arguments by name.

    Without a stand-in, the result does nothing if `name` only tunes, and otherwise refuses.
    """
    if stand_in is None:
        return functools.wraps(real)(lambda *_, **__: None if name in TUNING else refuse_unknown(name))
    signature = inspect.signature(real)
    if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        return stand_in  # it only passes its arguments on
    taken = {*inspect.signature(stand_in).parameters, *also_takes}

    @functools.wraps(real)
    def held(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for key, value in bound.arguments.items():
            if f"{name}({key})" in TUNING:
                continue
            if key not in taken and value is not signature.parameters[key].default:
                refuse_unknown(f"{name}({key})")
            check_fields(value)
        return stand_in(**{key: value for key, value in bound.arguments.items() if key in taken})

    held.stand_in, held.taken = stand_in, taken  # type: ignore[attr-defined]
    return held


def held_members(real: type, stand_in: type, init_takes: Collection[str] = ()) -> dict[str, Any]:
    """For each method and property that `real` defines, the one to put in its place."""
    members: dict[str, Any] = {}
    for key, theirs in vars(real).items():
        name, ours = f"{real.__name__}.{key}", vars(stand_in).get(key)
        is_protocol = key.startswith("__") and key != "__init__"
        if isinstance(theirs, property):
            members[key] = ours or property(_refusal(name))
        elif is_protocol or not (callable(theirs) or isinstance(theirs, classmethod)):
            continue
        elif isinstance(theirs, staticmethod | classmethod):
            members[key] = staticmethod(held_function(name, getattr(real, key), ours and ours.__func__))
        else:
            members[key] = held_function(name, theirs, ours, init_takes if key == "__init__" else ())
    return members


def _refusal(name: str) -> Callable[[Any], NoReturn]:
    return lambda _: refuse_unknown(name)
