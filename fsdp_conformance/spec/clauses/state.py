"""Initialisation and checkpoints."""

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "initialization.meta",
        "A model built on the meta device is initialised fully, buffers included, and then trains correctly.",
        "Any tensor that is missed holds uninitialised memory.",
        feature=Feature.META_INIT,
    ),
    Clause(
        "initialization.meta-memory",
        "Initialising from the meta device never holds the unsharded model on one rank's device.",
        "The meta device is used for models that do not fit on one device.",
        feature=Feature.META_INIT,
    ),
    Clause(
        "initialization.random",
        "Random initialisation gives different values to different shards and layers.",
        "Ranks with one seed draw the same shard, which divides the weight's matrix rank by N.",
        feature=Feature.META_INIT,
    ),
    Clause(
        "initialization.broadcast",
        "When asked, every rank takes the first rank's parameters and buffers, the non-persistent ones too.",
        "Only that rank has loaded the checkpoint.",
        feature=Feature.BROADCAST_INIT,
    ),
    Clause(
        "initialization.cast",
        "A model that is cast after wrapping trains correctly in its new dtype.",
        "The cast replaces the storage that padded shards point into.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.LATE_CHANGES,
    ),
    Clause(
        "checkpoint.full-state",
        "The full state has the unwrapped model's keys, shapes and dtypes, and loads into it strictly.",
        "The full state is what other programs load after training.",
    ),
    Clause(
        "checkpoint.snapshot",
        "The full state is current after every backward, step and evaluation.",
        "A cached or half-updated copy looks like a valid checkpoint.",
    ),
    Clause(
        "checkpoint.save-anytime",
        "Reading the full state between a forward and its backward disturbs neither.",
        "The read can free parameters that the backward still needs.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "checkpoint.load",
        "A loaded full state, with buffers and frozen weights, takes effect bit for bit, and training "
        "continues from it.",
        "A part that is not loaded keeps its random values.",
        feature=Feature.LOAD_STATE,
    ),
    Clause(
        "checkpoint.load-anytime",
        "A load between a forward and the next step takes effect.",
        "Unsharded copies from that forward would be used again.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.LOAD_STATE,
    ),
    Clause(
        "checkpoint.wrong",
        "A state with a missing key, an unknown key or a wrong shape is refused on every rank.",
        "Shards of the wrong shape can still be cut to fit.",
        feature=Feature.LOAD_STATE,
    ),
    Clause(
        "checkpoint.partial",
        "With `strict=False`, PyTorch's `set_model_state_dict` loads the given entries of a `fully_shard` "
        "model, and leaves the others as they are.",
        "Fine-tuning saves and loads the trainable parameters alone.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "checkpoint.local",
        "Each rank's own state, loaded between steps, restores the model bit for bit.",
        "In-memory snapshots are how jobs roll back.",
        feature=Feature.LOCAL_STATE,
    ),
    Clause(
        "checkpoint.local-anytime",
        "Each rank's own state, loaded after a forward with no backward, takes effect.",
        "The load can land in an unsharded copy that is then thrown away.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.LOCAL_STATE,
    ),
    Clause(
        "checkpoint.resume",
        "A run that resumes from a saved folder equals the uninterrupted run, bit for bit.",
        "Otherwise a failure after a restart cannot be reproduced.",
        feature=Feature.SHARDED_CHECKPOINT,
    ),
    Clause(
        "checkpoint.reshard",
        "A saved folder loads at another world size, or with replicas, and training continues correctly.",
        "A job may have to restart on a different number of machines.",
        feature=Feature.RESHARDING,
    ),
)
