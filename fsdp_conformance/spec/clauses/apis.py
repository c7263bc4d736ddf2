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
        "With a size threshold of 0, every module is a unit with the root's settings, and the model trains "
        "correctly.",
        "Settings must reach units that the user never sees.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.policies",
        "Policies by class and by callable wrap exactly the modules that they select. Giving a policy for a "
        "model that already has FSDP1 units raises `ValueError`.",
        "Transformers are wrapped by block class.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.manual",
        "`wrap` makes a unit with the settings of `enable_wrap`, or its own overrides, and does nothing "
        "outside that context.",
        "Model code calls it whether or not FSDP is on.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.init-function",
        "`param_init_fn` gives their values to the modules of a unit that is on the meta device, and is not "
        "called for other units.",
        "If `reset_parameters` runs in its place, the model starts from other weights, with no error.",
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
        "FSDP1's `state_dict()` has the unwrapped model's names, shapes and dtypes, whatever its "
        "`MixedPrecision`, and with ignored modules.",
        "A checkpoint must not depend on how the model was trained.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.tuning",
        "The options on prefetching and on limiting gathers change no result, and cause no race.",
        "Each takes a different path through the streams, and only the defaults are widely used.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "auto_wrap.scaler",
        "`ShardedGradScaler` raises its scale after `growth_interval` good steps, and restarts its count "
        "after an overflow on any rank.",
        "A scale that only falls lets small gradients underflow for the rest of the run.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "summon.parameters",
        "`summon_full_params` shows unsharded parameters under their original names, on rank 0 alone if "
        "asked, and without nested units if asked. Frozen ones stay frozen.",
        "It is how users inspect a sharded model.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "summon.gradients",
        "With `with_grads`, `summon_full_params` shows full, reduced gradients.",
        "It is the only way to see full gradients under FSDP1.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "summon.writeback",
        "Changes made inside `summon_full_params` persist with `writeback` and are discarded without.",
        "Edits that vanish, or leak, corrupt the model silently.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "summon.resharded",
        "After `summon_full_params`, even if it ends in an exception, the model is sharded again and "
        "continues to train.",
        "Otherwise the unsharded model stays in memory.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "summon.misuse",
        "`summon_full_params` with both `rank0_only` and `writeback` raises NotImplementedError.",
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
        "A second call would shard parameters that are already sharded.",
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
        "These containers have no forward in which to gather parameters.",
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
        "`set_reshard_after_forward` changes between steps. `ignored_params` stay unsharded and unreduced.",
        "The defaults treat the root specially, and these methods change state behind the hooks' back.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "state_api.tuning",
        "Grouping modules, sharding along another dimension, resharding over fewer ranks, explicit "
        "prefetching and deferring work to the last microbatch change no result, and cause no race. A "
        "gradient divide factor takes the place of the number of ranks.",
        "Each takes a different path through the engine, and only the defaults are widely used.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "state_api.wording",
        "The errors of the `state_api` clauses contain the key words of PyTorch's messages.",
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
        "With the log switched off, nothing is logged. With no group or mesh given, `fully_shard` creates "
        "both from the environment.",
        "A script under `torchrun` should need no set-up besides the call to `fully_shard`.",
        feature=Feature.FSDP2_API,
    ),
)
