"""The effect of each argument and method of `FullyShardedDataParallel`."""

from functools import partial

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

_clause = partial(Clause, feature=Feature.FSDP1_API)

CLAUSES = (
    _clause(
        "wrapper_state.types",
        "Under each state-dict type, a state loads back exactly. A full state has full tensors; the others "
        "hold only this rank's part. The type is the same for all units, and its context restores the one "
        "before.",
        "Each type is a different code path to a checkpoint.",
    ),
    _clause(
        "wrapper_state.configs",
        "`offload_to_cpu` puts a model's or optimizer's state on the CPU, and `rank0_only` leaves that of "
        "the other ranks empty.",
        "Without them a large model's state does not fit.",
    ),
    _clause(
        "wrapper_state.optimizer",
        "Every pair of functions that saves and loads optimizer state resumes training exactly, in a new "
        "optimizer.",
        "Lost momentum raises no error, and only makes the model worse.",
    ),
    _clause(
        "wrapper_state.rekey",
        "`rekey_optim_state_dict` translates between a saved state and the optimizer of an unsharded "
        "model, both ways.",
        "Training moves between sharded and unsharded runs.",
    ),
    _clause(
        "wrapper_state.recipes",
        "`torch.distributed.checkpoint`, `ShardedGradScaler`, and foreach and fused optimizers give plain "
        "PyTorch's results.",
        "Programs use them as PyTorch's manual says.",
    ),
    _clause(
        "wrapper_options.comm-hook",
        "A communication hook replaces the reduction of every unit, and gets its state, in the reduce dtype.",
        "Gradient compression is built on it.",
    ),
    _clause(
        "wrapper_options.apply",
        "`apply` gives its function unsharded parameters, and keeps the changes.",
        "Models are initialised with it.",
    ),
    _clause(
        "wrapper_options.prefetch",
        "`backward_prefetch` starts the next gather before a unit's gradients are computed, before they "
        "are reduced, or not early at all. `forward_prefetch` starts it before a unit's forward.",
        "The choice trades memory for overlap.",
    ),
    _clause(
        "wrapper_options.precision",
        "Under a wrapping policy, batch norms compute in float32. `keep_low_precision_grads` leaves "
        "gradients in the low precision, and the two options on inputs decide which units cast theirs. "
        "In PyTorch's own engine, `FSDP_USE_FULL_PREC_IN_EVAL=1` makes evaluation use float32.",
        "Batch statistics are too inaccurate in 16 bits.",
    ),
    _clause(
        "wrapper_options.own-groups",
        "HSDP without groups or a mesh shards within a node and averages over all ranks.",
        "This is the default way to ask for HSDP.",
    ),
    _clause(
        "wrapper_options.selection",
        "`CustomPolicy` wraps the modules that it selects, with their own arguments, and `ignored_states` "
        "stay unsharded and unreduced. `fsdp_modules` and `check_is_root` tell the units apart.",
        "They decide what is sharded, and how.",
    ),
    _clause(
        "wrapper_options.order-check",
        "At the debug level `DETAIL`, ranks that run different units raise in the first forward. An order "
        "that changes on all ranks alike still trains correctly.",
        "Units of one size would otherwise silently exchange their weights.",
    ),
    _clause(
        "wrapper_options.scaler",
        "`ShardedGradScaler` scales nested outputs, grows after its interval, takes a new scale, and does "
        "nothing when it is disabled.",
        "Programs use it wherever they would use `GradScaler`.",
    ),
    _clause(
        "wrapper_strategies.results",
        "Under each sharding strategy, with flat or original parameters, accumulation, clipping, "
        "`summon_full_params` and full states give plain PyTorch's results. An ignored parameter counts "
        "once in the norm.",
        "Each strategy takes its own path through all of them.",
    ),
    _clause(
        "wrapper_strategies.gathers",
        "A forward gathers each sharded unit once. Only `FULL_SHARD` gathers again in backward, and not the "
        "root. Prefetching stays one unit ahead in every step.",
        "That is the difference between the strategies, and it changes no result.",
        Level.SHOULD,
    ),
    _clause(
        "wrapper_strategies.freed",
        "After wrapping, a last backward, `summon_full_params`, saving or loading, the device holds only "
        "shards and their gradients.",
        "One forgotten buffer is as large as a unit.",
        Level.SHOULD,
    ),
    _clause(
        "wrapper_resuming.types",
        "After a full or sharded state of the model and the optimizer is loaded, a run continues bit for "
        "bit: under every strategy, mesh and precision, with offload, and with ignored, frozen and "
        "tied parts. Further training does not change an optimizer's state that has been taken.",
        "Each state-dict type has its own path for each of these.",
    ),
    _clause(
        "wrapper_resuming.keys",
        "A state has the plain model's keys, shapes and dtypes, also under a prefix or from an inner "
        "wrapper. With `strict=False`, a load reports what it lacks and keeps those values. On a device "
        "mesh, a sharded state has DTensors.",
        "Models gain and lose parameters between checkpoints.",
    ),
    _clause(
        "wrapper_habits.modes",
        "A model trains correctly after a forward in inference mode, and when backward starts inside the "
        "root's forward.",
        "Lightning does both, in validation and under manual optimization.",
        Level.CORRECT_OR_REFUSED,
    ),
    _clause(
        "wrapper_habits.set-up",
        "`sync_module_states` reaches every parameter and buffer of a model on the host. What is ignored "
        "stays where it is, and the names of parameters agree with those of modules.",
        "Large embedding tables are kept on the host, and only the first rank loads the rest.",
    ),
    _clause(
        "wrapper_tools.optimizers",
        "An optimizer resumes exactly if it covers part of the model, keeps no state or state of its own, "
        "lives in a subgroup, or has a compiled model. One that is applied in backward gives the usual "
        "weights.",
        "FSDP1 translates each optimizer's state to and from its flat parameters.",
    ),
    _clause(
        "wrapper_tools.same-result",
        "Results are right at every debug level, with low-precision gradients that accumulate, empty shards, "
        "combined policies, DTensor buffers, and a scaler on the CPU.",
        "Each has code of its own, which an ordinary run never reaches.",
    ),
    _clause(
        "state_memory.types",
        "With `offload_to_cpu`, saving, loading and summoning hold only a few units on the device at a time, "
        "and leave nothing there. A loaded optimizer keeps only its shards of a full state.",
        "A run that fits while it trains would die at its first checkpoint.",
        Level.SHOULD,
    ),
    _clause(
        "wrapper_arguments.refused",
        "Arguments and calls that PyTorch refuses raise the same type of exception.",
        "A program that works only here is not portable, and one that ignores them is wrong.",
    ),
)
