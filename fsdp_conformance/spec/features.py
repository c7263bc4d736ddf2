"""The optional features that an adapter can claim. Each is also a profile."""

from enum import Enum

from fsdp_conformance.spec.versions import in_version


class Feature(str, Enum):
    """A feature's value is its name in reports and options; `summary` says what claiming it means."""

    summary: str

    def __new__(cls, value: str, summary: str = "") -> "Feature":
        member = str.__new__(cls, value)
        member._value_ = value
        member.summary = summary
        return member

    def __str__(self) -> str:
        return self.value

    # Behaviour of the implementation that needs no code in the adapter.
    AUTOGRAD = "autograd", "Any use of autograd: containers, hooks, several forwards or backwards."
    CONTROL_FLOW = "control-flow", "Models whose path changes between steps or ranks."
    FROZEN = "frozen", "Parameters with `requires_grad=False`."
    TIED = "tied", "Parameters and modules that are used in several places."
    RECOMPUTE = "recompute", "Activation checkpointing."
    BOUNDED_MEMORY = "bounded-memory", "Only a few units are whole at a time."
    STREAMS = "streams", "Results do not depend on the timing of device streams."
    COMMUNICATION = "communication", "ZeRO-3's traffic, in one order on all ranks."
    BACKEND = "backend", "Work stays on the device that the model is on."
    COMBINATIONS = "combinations", "Any two claimed features at once."
    MODELS = "models", "Real architectures from `transformers`."

    # Settings of the `Plan`, and optional methods of `Sharded`.
    NO_RESHARD = "no-reshard", "`plan.reshard_after_forward=False`."
    NO_SYNC = "no-sync", "Microbatches whose gradients stay local."
    FULL_GRADS = "full-grads", "Reading whole gradients."
    CPU_OFFLOAD = "cpu-offload", "`plan.offload`."
    MIXED_PRECISION = "mixed-precision", "`plan.precision.param`, for each of the adapter's `dtypes`."
    REDUCE_DTYPE = "reduce-dtype", "`plan.precision.reduce` other than the parameter dtype."
    BUFFER_DTYPE = "buffer-dtype", "`plan.precision.buffer`."
    OUTPUT_DTYPE = "output-dtype", "`plan.precision.output`."
    INPUT_CAST = "input-cast", "Floating-point inputs are cast to the parameter dtype."
    UNIT_PRECISION = "unit-precision", "`plan.unit_precision`."
    LOSS_SCALING = "loss-scaling", "`plan.loss_scale`."
    CLIPPING = "clipping", "`plan.clip`."
    HOST_INIT = "host-init", "A model that arrives on the CPU: `Placement.HOST`."
    META_INIT = "meta-init", "A model that arrives on the meta device: `Placement.META`."
    BROADCAST_INIT = "broadcast-init", "`plan.broadcast`."
    LATE_CHANGES = "late-changes", "Moves, casts and forwards between wrapping and building the optimizer."
    REFREEZE = "refreeze", "Changing `requires_grad` after wrapping."
    FORWARD_METHODS = "forward-methods", "`plan.forward_methods`."
    PARAMETER_HOOKS = "parameter-hooks", "Hooks on the parameters that the optimizer holds."
    PARAM_GROUPS = "param-groups", "Optimizer groups chosen by parameter name."
    LOAD_STATE = "load-state", "Loading a full state into a sharded model."
    LOCAL_STATE = "local-state", "Saving and loading each rank's own state in memory."
    OPTIMIZER_STATE = "optimizer-state", "Reading and loading the full optimizer state."
    SHARDED_CHECKPOINT = "sharded-checkpoint", "Saving model and optimizer to a folder, and resuming."
    RESHARDING = "resharding", "Loading such a folder at another world size."
    HYBRID = "hybrid", "`plan.mesh` with a `replicate` dimension."
    SUBGROUPS = "subgroups", "`plan.mesh` over some of the ranks."
    TENSOR_PARALLEL = "tensor-parallel", "A model whose parameters are already split as DTensors."
    COMPILE = "compile", "Units compiled with `torch.compile`."
    THREADS = "threads", "Ranks that are threads of one process."
    FAKE_WORLD = "fake-world", "One rank of a fake process group."

    # Since version 2 of the spec.
    EXPERTS = "experts", "`plan.expert_units`, on `plan.expert_mesh`."
    TOKEN_LOSS = "token-loss", "A loss averaged over the tokens of all ranks: `Sharded.step_on_tokens`."
    FINETUNING = "finetuning", "Low-rank adapters over a frozen base of any dtype, and copies of a model."
    EXPORT = "export", "The full state, as it is returned, serves other programs."
    ASYNC_SAVE = "async-save", "Saving to a folder while training goes on: `Sharded.start_save`."
    WHOLE_SHAPES = "whole-shapes", "Between passes, parameters compute like whole tensors, as DTensors do."
    PIPELINE = "pipeline", "`Sharded.module` as a stage of `torch.distributed.pipelining`."
    CONTEXT_PARALLEL = "context-parallel", "`plan.mesh` flattened from data- and context-parallel ranks."

    # Drop-in APIs, called directly.
    FSDP1_API = "fsdp1-api", "A drop-in for the `FullyShardedDataParallel` wrapper class."
    FSDP2_API = "fsdp2-api", "A drop-in for `fully_shard`."
    LIGHTNING = "lightning", "A strategy for Lightning's `Trainer`."
    LIGHTNING_OPTIONS = "lightning-options", "That strategy takes the keywords of Lightning's `FSDPStrategy`."


def features_in_spec(version: int) -> frozenset[Feature]:
    """Every feature of that version of the spec."""
    return frozenset(feature for feature in Feature if in_version(version, feature.value))


#: What an adapter claims by default: features that need no code in it. It never grows.
BEHAVIOURS = frozenset(
    {
        Feature.AUTOGRAD,
        Feature.CONTROL_FLOW,
        Feature.FROZEN,
        Feature.TIED,
        Feature.RECOMPUTE,
        Feature.BOUNDED_MEMORY,
        Feature.STREAMS,
        Feature.COMMUNICATION,
        Feature.BACKEND,
        Feature.COMBINATIONS,
        Feature.MODELS,
    }
)

#: What `Adapter.dtypes` can leave out. Like an unclaimed feature, each can make a case `unsupported`.
DTYPES = ("bfloat16", "float16")

CORE = "core"
#: The profile of the rules that `check` holds a training script to.
SCRIPT = "script"
#: What `gate` calls the user's own cases, and those on the user's own model.
OWN = "own"
PROFILES = (CORE, *(feature.value for feature in Feature))
