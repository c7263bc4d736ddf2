"""Every choice that a program can make. One that is declared here is crossed with all the others.

A choice is written `factor=value`, and a factor that a program does not name keeps its default. What a
value does is in `model.py`, `setup.py`, `loop.py` or `drop_in.py`. docs/combinations.md says how to add one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fsdp_conformance.spec.features import Feature as F
from fsdp_conformance.spec.releases import Change

FULLY_SHARD, WRAPPER, EITHER = "fully_shard", "wrapper", "either"


@dataclass(frozen=True)
class Choice:
    factor: str
    value: str
    needs: tuple[F, ...]
    #: The factors and choices that it cannot go with: even plain PyTorch has no one answer for the two,
    #: or one of them would undo the other.
    against: frozenset[str]
    #: Those with which it fails in PyTorch's own tools, such as the state-dict helpers, whatever the engine.
    #: Only PyTorch's engines answer for that, so only their programs have these pairs.
    fails_in_tools: frozenset[str]
    tools_fixed_by: Change | None
    #: Choices without which it would do nothing. They count unless the program names their factor.
    implies: tuple[str, ...]
    #: An engine may refuse it together with any of these factors and choices; "always" means by itself.
    refusable: frozenset[str]
    #: The API of PyTorch's that it is part of, if any.
    api: str
    #: A name or a behaviour that older versions of PyTorch lack.
    since: str | Change

    @property
    def name(self) -> str:
        return f"{self.factor}={self.value}"


def _choices(
    factor: str,
    values: str,
    *needs: F,
    against: str = "",
    fails_in_tools: str = "",
    tools_fixed_by: Change | None = None,
    implies: str = "",
    refusable: str = "",
    api: str = "",
    since: str | Change = "",
) -> Iterator[Choice]:
    for value in values.split():
        yield Choice(
            factor,
            value,
            needs,
            frozenset(against.split()),
            frozenset(fails_in_tools.split()),
            tools_fixed_by,
            tuple(implies.split()),
            frozenset(refusable.split()),
            api,
            since,
        )


# PyTorch's own scaler and batched optimizers take no parameters from different meshes.
_ONE_MESH = "scaling optimizer=foreach optimizer=fused"
# Only SGD without momentum treats a zero gradient like none, and an engine may give either.
_PLAIN_SGD = "optimizer"
# Through an API these are PyTorch's helpers, which fail it. `optimizer_frozen` asks the adapter instead.
_SAVES_OPTIMIZER = "refreeze"
# PyTorch's own `set_state_dict` needs a state for every parameter, and cannot take a full state into these.
_LACKS_STATE = "refreeze unused route=skipping reduction=unused"
_NO_FULL_STATE = "extra=scalar offload mesh=tensor mesh=sequence placement=own_mesh"
# Nor can it take a full state into an optimizer that keeps none.
_STATELESS = "dtype=wide_gradients"
# The helpers of torch 2.15 create an optimizer's state from gradients in the parameters' own dtype.
_OPTIMIZER_HELPERS = (
    "checkpoint=optimizer checkpoint=sharded checkpoint=background "
    "checkpoint=dcp_flat checkpoint=dcp_full checkpoint=dcp_broadcast"
)
# With `fully_shard` these are PyTorch's own scaler and norm, which fail on offloaded and empty shards.
_TOOLS = f"api={FULLY_SHARD}"
# A buffer that differs between ranks is saved from one of them.
_LOADS = "checkpoint resume edit=load"
# A batch norm's buffers must have the dtype of its weights.
_LOW_WEIGHTS = "precision=bfloat16 precision=reduce_wide precision=raw_inputs precision=output scaling"
# PyTorch then has no gradient for the inside of a checkpoint.
_REENTRANT = "recompute=reentrant recompute=reentrant_inside"
# These run a unit again, on the input that it has changed.
_RUNS_AGAIN = (
    "recompute=around recompute=across recompute=reentrant recompute=selective "
    "recompute=offloaded recompute=wrapper recompute=composable"
)

_MODEL = [
    *_choices("inputs", "tokens"),
    *_choices("inputs", "gradient", F.AUTOGRAD, against="tie=ends scaling"),
    *_choices("extra", "buffers tiny"),
    *_choices("extra", "scalar", refusable="always"),
    *_choices("extra", "batch_norm", against=f"{_LOW_WEIGHTS} {_LOADS}"),
    *_choices("signature", "keywords unused_output", F.AUTOGRAD),
    # PyTorch's backward hooks take only tensors and tuples, and forbid changing those in place.
    *_choices("signature", "dict dataclass view", F.AUTOGRAD, against="hooks=backward"),
    # Each unit is handed one dict, and reads what an earlier unit wrote into it.
    *_choices("signature", "shared_dict", F.AUTOGRAD),
    *_choices(
        "signature", "changed_input", F.AUTOGRAD, against=f"hooks=backward {_RUNS_AGAIN}", refusable="always"
    ),
    *_choices(
        "tie",
        "ends",
        F.TIED,
        implies="inputs=tokens",
        refusable="units start=meta start=meta_broadcast",
    ),
    *_choices("tie", "within", F.TIED, refusable="units=every units=inner start=meta start=meta_broadcast"),
    *_choices("tie", "across", F.TIED, refusable="always"),
    *_choices("frozen", "unit", F.FROZEN, against="refreeze", refusable="units=root units=inner group"),
    # A further unit, which runs under `no_grad`.
    *_choices("frozen", "teacher", F.FROZEN, against="unused=unit unused=no_grad", refusable="units=root"),
    *_choices("frozen", "biases", F.FROZEN, refusable="always"),
    *_choices("frozen", "stem", F.FROZEN, against=_REENTRANT, refusable="always"),
    *_choices("frozen", "most", F.FROZEN, against=f"refreeze {_REENTRANT}", refusable="always"),
    *_choices("frozen", "base", F.FROZEN, F.FINETUNING, against=_REENTRANT, refusable="always"),
    *_choices("route", "twice", F.TIED),
    *_choices("route", "chunked_head", F.TIED, implies="units=ends"),
    *_choices("route", "reordered", F.CONTROL_FLOW),
    *_choices("route", "skipping", F.CONTROL_FLOW, against=f"{_PLAIN_SGD} frozen=most"),
    *_choices("unused", "never no_grad", F.CONTROL_FLOW, against=_PLAIN_SGD),
    *_choices(
        "unused",
        "unit",
        F.CONTROL_FLOW,
        F.NO_SYNC,
        implies="microbatches=local",
        against=f"{_PLAIN_SGD} microbatches=synced",
    ),
    *_choices(
        "unused",
        "first_microbatch last_microbatch",
        F.CONTROL_FLOW,
        F.NO_SYNC,
        implies="microbatches=local",
        against=_PLAIN_SGD,
    ),
    *_choices(
        "unused", "on_some_ranks", F.CONTROL_FLOW, against=f"{_PLAIN_SGD} units=every", refusable="always"
    ),
    *_choices("recompute", "inside around across reentrant reentrant_inside selective", F.RECOMPUTE),
    *_choices("recompute", "offloaded wrapper wrapper_inside composable", F.RECOMPUTE),
    *_choices("hooks", "forward backward tensor", F.AUTOGRAD),
    *_choices("hooks", "parameter", F.PARAMETER_HOOKS),
]
_SETUP = [
    *_choices("mesh", "one three four"),
    *_choices("mesh", "hybrid replicas", F.HYBRID),
    *_choices("mesh", "subgroups", F.SUBGROUPS),
    *_choices("mesh", "tensor sequence", F.TENSOR_PARALLEL, fails_in_tools=_ONE_MESH),
    *_choices(
        "mesh",
        "experts",
        F.EXPERTS,
        # A broadcast would give every rank the first one's experts, which nothing can initialise anew.
        against="start=broadcast start=meta start=meta_broadcast",
        fails_in_tools=_ONE_MESH,
    ),
    *_choices("mesh", "context", F.CONTEXT_PARALLEL, against="extra=batch_norm inputs=gradient"),
    *_choices("units", "root every nested inner", against="precision=per_unit"),
    *_choices("units", "ends"),
    *_choices("reshard", "never", F.NO_RESHARD),
    *_choices("precision", "bfloat16", F.MIXED_PRECISION),
    *_choices("precision", "reduce_wide reduce_narrow", F.MIXED_PRECISION, F.REDUCE_DTYPE),
    *_choices(
        "precision",
        "per_unit",
        F.MIXED_PRECISION,
        F.UNIT_PRECISION,
        against="signature=keywords group route=reordered",
    ),
    *_choices("precision", "raw_inputs", F.MIXED_PRECISION, F.INPUT_CAST),
    *_choices("precision", "output", F.MIXED_PRECISION, F.OUTPUT_DTYPE),
    *_choices("precision", "buffers", F.MIXED_PRECISION, F.BUFFER_DTYPE, implies="extra=buffers"),
    *_choices(
        "scaling", "steady", F.MIXED_PRECISION, F.LOSS_SCALING, against="precision", fails_in_tools=_TOOLS
    ),
    *_choices(
        "scaling",
        "overflow",
        F.MIXED_PRECISION,
        F.LOSS_SCALING,
        # No checkpoint has the lowered scale, and the gradients are infinite.
        against="precision checkpoint resume read=gradients",
        fails_in_tools=_TOOLS,
    ),
    *_choices("offload", "on", F.CPU_OFFLOAD),
    *_choices("start", "host", F.HOST_INIT),
    *_choices("start", "meta", F.META_INIT),
    *_choices("start", "moved", F.LATE_CHANGES, refusable="offload mesh=tensor mesh=sequence"),
    *_choices("start", "broadcast", F.BROADCAST_INIT),
    *_choices("start", "meta_broadcast", F.META_INIT, F.BROADCAST_INIT),
    *_choices("optimizer", "adamw foreach"),
    *_choices("optimizer", "fused", api=EITHER),
    *_choices("optimizer", "groups", F.PARAM_GROUPS),
    *_choices("optimizer", "adafactor", F.WHOLE_SHAPES),
    *_choices("clip", "two one", F.CLIPPING),
    *_choices("clip", "infinity", F.CLIPPING, fails_in_tools=_TOOLS, refusable="always"),
]
_LOOP = [
    *_choices("microbatches", "synced"),
    *_choices("microbatches", "local mixed", F.NO_SYNC),
    *_choices("passes", "joint separate reversed staggered", F.AUTOGRAD),
    *_choices("passes", "retained", F.AUTOGRAD, against="recompute=selective recompute=composable"),
    *_choices("passes", "method", F.FORWARD_METHODS),
    *_choices("evaluate", "first after_step with_graph before_step between_microbatches", F.CONTROL_FLOW),
    *_choices("loss", "tokens"),
    *_choices("read", "weights"),
    *_choices("read", "gradients", F.FULL_GRADS),
    *_choices("zero", "in_place", against="refreeze"),
    *_choices("zero", "discard after_forward"),
    *_choices("schedule", "decay"),
    *_choices(
        "refreeze",
        "freeze unfreeze",
        F.FROZEN,
        F.REFREEZE,
        refusable="units=root units=inner group",
    ),
    *_choices("edit", "load", F.LOAD_STATE, refusable="evaluate"),
    *_choices("checkpoint", "full", F.LOAD_STATE, refusable="evaluate"),
    *_choices("checkpoint", "local", F.LOCAL_STATE, refusable="evaluate"),
    *_choices(
        "checkpoint",
        "optimizer",
        F.LOAD_STATE,
        F.OPTIMIZER_STATE,
        fails_in_tools=_SAVES_OPTIMIZER,
        refusable="evaluate",
    ),
    *_choices(
        "checkpoint",
        "optimizer_frozen",
        F.LOAD_STATE,
        F.OPTIMIZER_STATE,
        F.FROZEN,
        F.REFREEZE,
        implies="refreeze=freeze",
        against=f"api={FULLY_SHARD} api={WRAPPER} refreeze=unfreeze",
        refusable="evaluate units=root units=inner",
    ),
    *_choices(
        "checkpoint", "sharded", F.SHARDED_CHECKPOINT, fails_in_tools=_SAVES_OPTIMIZER, refusable="evaluate"
    ),
    *_choices(
        "checkpoint", "background", F.ASYNC_SAVE, fails_in_tools=_SAVES_OPTIMIZER, refusable="evaluate"
    ),
    *_choices("resume", "new_model", F.SHARDED_CHECKPOINT, implies="checkpoint=sharded"),
    *_choices("stream", "side", F.STREAMS),
]
_FOUR_SHARDS = "mesh=one mesh=three mesh=hybrid mesh=replicas mesh=subgroups mesh=tensor mesh=sequence"
_NO_REPLICAS = (
    "mesh=one mesh=three mesh=four mesh=subgroups mesh=tensor mesh=sequence mesh=experts mesh=context"
)
_NEWER = "FSDPModule.set_reduce_scatter_max_input_buffers"
_APIS = [
    *_choices("api", FULLY_SHARD, api=FULLY_SHARD),
    *_choices("api", WRAPPER, api=WRAPPER),
    *_choices("edit", "in_place data gradients", api=EITHER),
    *_choices("edit", "move", api=FULLY_SHARD, refusable="offload"),
    *_choices("zero", "module", api=EITHER),
    *_choices("checkpoint", "dcp_flat", api=EITHER, fails_in_tools=_LACKS_STATE, refusable="evaluate"),
    *_choices(
        "checkpoint",
        "dcp_full dcp_broadcast",
        api=EITHER,
        against="mesh=subgroups",  # A full state always goes over the default group.
        fails_in_tools=f"{_LACKS_STATE} {_NO_FULL_STATE} {_STATELESS} schedule",
        refusable="evaluate",
    ),
    *_choices("edit", "replace assign", F.LATE_CHANGES, api=FULLY_SHARD, against="tie", refusable="always"),
    *_choices("group", "pairs", api=FULLY_SHARD, against="units=root units=inner"),
    *_choices("reshard", "default", api=FULLY_SHARD),
    *_choices(
        "reshard", "pairs", api=FULLY_SHARD, implies="mesh=four", against=f"{_FOUR_SHARDS} defer=all_reduce"
    ),
    *_choices("placement", "columns", api=FULLY_SHARD, against="mesh=three", refusable="reshard=pairs"),
    *_choices(
        "placement",
        "own_mesh",
        api=FULLY_SHARD,
        implies="mesh=four",
        against=f"{_FOUR_SHARDS} transport reshard=pairs defer=all_reduce",
        fails_in_tools=_ONE_MESH,
        since="ShardPlacementResult",
    ),
    *_choices(
        "placement", "ragged", api=FULLY_SHARD, since=Change.UNEVEN_ANY_DIMENSION, refusable="reshard=pairs"
    ),
    *_choices(
        "dtype",
        "override",
        F.MIXED_PRECISION,
        api=FULLY_SHARD,
        implies="extra=tiny precision=bfloat16",
        against="extra=buffers extra=batch_norm precision=buffers scaling",
        since="MixedPrecisionPolicy.param_dtype_override_fn",
    ),
    # Of plain PyTorch's optimizers, only SGD takes gradients that are wider than their parameters.
    *_choices(
        "dtype",
        "wide_gradients",
        F.MIXED_PRECISION,
        api=FULLY_SHARD,
        implies="precision=bfloat16",
        against="optimizer scaling",
        fails_in_tools=_OPTIMIZER_HELPERS,
        tools_fixed_by=Change.HELPERS_KEEP_GRAD_DTYPE,
        since=Change.GRAD_DTYPE,
    ),
    *_choices("defer", "finalize", F.NO_SYNC, api=FULLY_SHARD, since="FSDPModule.finalize_backward"),
    *_choices("gather", "kept_storage", api=FULLY_SHARD, since="FSDPModule.set_keep_unsharded_storage"),
    *_choices("gather", "current_stream", api=FULLY_SHARD, since="FSDPModule.set_unshard_in_current_stream"),
    *_choices(
        "transport",
        "all_reduce",
        F.HYBRID,
        api=FULLY_SHARD,
        implies="mesh=hybrid",
        against=_NO_REPLICAS,
        since="FSDPModule.set_custom_all_reduce",
    ),
    *_choices(
        "transport",
        "native_copy",
        api=FULLY_SHARD,
        refusable="placement=ragged",
        since="FSDPModule.set_reduce_scatter_input_fn",
    ),
    *_choices("defer", "reshard last_backward", api=FULLY_SHARD, implies="microbatches=synced"),
    *_choices(
        "defer",
        "all_reduce",
        F.HYBRID,
        api=FULLY_SHARD,
        implies="microbatches=synced mesh=hybrid",
        against=_NO_REPLICAS,
    ),
    *_choices("prefetch", "lists unshard", api=FULLY_SHARD),
    *_choices("prefetch", "event", F.STREAMS, api=FULLY_SHARD),
    *_choices("transport", "custom hook", api=FULLY_SHARD),
    *_choices("reduction", "divide_factor sums", api=FULLY_SHARD),
    *_choices("reduction", "buffers own_group", api=FULLY_SHARD, since=_NEWER),
    *_choices("reduction", "unused", api=FULLY_SHARD, since=_NEWER, against=_PLAIN_SGD),
    *_choices(
        "parameters",
        "flat",
        api=WRAPPER,
        against="optimizer=groups refreeze read=gradients mesh=tensor mesh=sequence",
    ),
    *_choices("prefetch", "forward late none unlimited", api=WRAPPER),
    *_choices("reshard", "no_shard", api=WRAPPER, against="mesh=hybrid mesh=replicas"),
    *_choices("edit", "summon", api=WRAPPER),
    *_choices("transport", "comm_hook", api=WRAPPER, against="mesh=hybrid mesh=replicas"),
]

CHOICES = {choice.name: choice for choice in (*_MODEL, *_SETUP, *_LOOP, *_APIS)}
#: What an API has no way of its own to do.
LACKING = {
    FULLY_SHARD: {F.BUFFER_DTYPE, F.BROADCAST_INIT, F.LOAD_STATE},
    WRAPPER: {
        F.OUTPUT_DTYPE,
        F.FORWARD_METHODS,
        F.PARAMETER_HOOKS,
        F.WHOLE_SHAPES,
        F.EXPERTS,
        F.CONTEXT_PARALLEL,
    },
}
