"""The two drop-in APIs. Here alone, PyTorch's names, exception types and log lines count."""

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "auto_wrap.size",
        "The size policy wraps a module when the parameters not yet wrapped inside it number at least the "
        "threshold.",
        "Units decide memory use and checkpoint layout.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.every-module",
        "With threshold 0 every module is a unit with the root's settings, and the model trains correctly.",
        "Settings must reach units that the user never sees.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.policies",
        "Policies by class and by callable wrap exactly the modules that they select. A policy for a model "
        "that has wrappers already raises `ValueError`.",
        "Transformers are wrapped by block class.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.manual",
        "`wrap` makes a unit with the settings of `enable_wrap`, or its own overrides, and does nothing "
        "outside it.",
        "Model code calls it whether or not FSDP is on.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.ignored",
        "Ignored modules are neither wrapped, sharded nor reduced.",
        "Users manage those parameters themselves.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.strategies",
        "Units with different sharding strategies, `NO_SHARD` among them, train and clip correctly together.",
        "An unsharded unit's gradient is all-reduced, and must count once in the norm.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.state-dict",
        "The wrapper's `state_dict()` has the unwrapped model's names, shapes and dtypes, whatever its "
        "`MixedPrecision`, and with ignored modules.",
        "A checkpoint must not depend on how the model was trained.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.tuning",
        "The options on prefetching and on limiting gathers change no result, and cause no race.",
        "Each takes another path through the streams, and only the defaults are widely used.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.scaler",
        "`ShardedGradScaler` raises its scale after `growth_interval` good steps, and counts anew after an "
        "overflow on any rank.",
        "A scale that only falls lets small gradients underflow for the rest of the run.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "summon.parameters",
        "`summon_full_params` shows whole parameters under their original names, on rank 0 alone if asked, "
        "and without nested units if asked.",
        "It is how users inspect a sharded model.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "summon.gradients",
        "With `with_grads`, it shows whole, reduced gradients.",
        "It is the only way to see them.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "summon.writeback",
        "Changes made inside it persist with `writeback` and are discarded without.",
        "Edits that vanish, or leak, corrupt the model silently.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "summon.resharded",
        "Afterwards, also after an exception, the model is sharded again and trains on.",
        "Otherwise the whole model stays in memory.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "summon.misuse",
        "`rank0_only` with `writeback` raises NotImplementedError.",
        "The other ranks have nothing to write back.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "state_api.distinct",
        "Each `fully_shard` call makes a state of its own, and other modules have none.",
        "Tools find units through `fully_shard.state`.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "state_api.once",
        "A second `fully_shard` on a module raises AssertionError.",
        "It would shard the shards.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "state_api.class-swap",
        "Only the module itself becomes an `FSDP<Class>`, an instance of its own class and of `FSDPModule`. "
        "A slice of a sharded Sequential is a plain one.",
        "Code that checks types must keep working.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "state_api.containers",
        "`fully_shard` on a ModuleList or ModuleDict raises ValueError.",
        "They have no forward in which to gather.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "state_api.deepcopy",
        "`copy.deepcopy` of a sharded module raises AssertionError.",
        "A copy would share hooks and state with the original.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "state_api.methods",
        "A model trains correctly with the default arguments, after `unshard` and `reshard`, and when "
        "`set_reshard_after_forward` changes between steps. `ignored_params` stay whole and unreduced.",
        "The defaults treat the root specially, and these methods change state behind the hooks' back.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "state_api.tuning",
        "Grouping modules, sharding along another dimension, resharding over fewer ranks, explicit "
        "prefetching and deferring work to the last microbatch change no result, and cause no race. A "
        "gradient divide factor takes the place of the number of ranks.",
        "Each takes another path through the engine, and only the defaults are widely used.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "state_api.wording",
        "Those errors contain PyTorch's key words.",
        "Callers and search engines match on them.",
        Level.SHOULD,
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "logging.markers",
        "With the log switched on, a step logs the root's and each unit's forward and backward markers, by "
        "name and in a possible order.",
        "These lines are how a hang is debugged.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "logging.silent",
        "With the switch off, nothing is logged. With no group or mesh given, `fully_shard` creates both "
        "from the environment.",
        "A script under `torchrun` needs no more than the call.",
        feature=Feature.FSDP2_API,
    ),
)
