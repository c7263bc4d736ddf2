"""Meshes and communication."""

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "hybrid.parity",
        "HSDP trains as one process does for every split of the ranks into replicas and shards, and "
        "replicas stay bit-identical.",
        "The mean is over both dimensions, and either can have size one.",
        feature=Feature.HYBRID,
    ),
    Clause(
        "hybrid.combined",
        "HSDP also trains correctly with accumulation, clipping and mixed precision.",
        "The second reduction has its own buffers, dtype and timing.",
        feature=Feature.HYBRID,
    ),
    Clause(
        "hybrid.subgroups",
        "A model sharded over some ranks involves only those, even without global rank 0, and groups may be "
        "made and destroyed repeatedly.",
        "The default group and global ranks are easily used by mistake.",
        feature=Feature.SUBGROUPS,
    ),
    Clause(
        "hybrid.subgroup-state",
        "Optimizer state and checkpoints work when a model is sharded over only some ranks.",
        "Saving code often gathers to global rank 0, which may not be in the group.",
        feature=Feature.SUBGROUPS,
    ),
    Clause(
        "hybrid.tensor-parallel",
        "A model that is split by tensor parallelism, along its first or last dimension, trains and clips "
        "as one process does.",
        "Gradients are averaged over the data-parallel ranks only.",
        feature=Feature.TENSOR_PARALLEL,
    ),
    Clause(
        "communication.order",
        "All ranks of a group issue the same collectives in the same order.",
        "Another order stalls on some backends and mixes data on others.",
        feature=Feature.COMMUNICATION,
    ),
    Clause(
        "communication.volume",
        "A step moves at most three times the parameters' bytes: two gathers and one reduction.",
        "That is ZeRO-3's cost; more means that something is sent twice.",
        feature=Feature.COMMUNICATION,
    ),
    Clause(
        "communication.no-reshard",
        "Without resharding after forward, parameters are gathered once a step.",
        "Skipping the second gather is the only reason to keep the parameters in memory.",
        Level.SHOULD,
        feature=Feature.NO_RESHARD,
    ),
    Clause(
        "communication.no-sync",
        "A microbatch without sync sends no gradients.",
        "Avoiding that traffic is the only purpose of turning off gradient sync.",
        feature=Feature.NO_SYNC,
    ),
    Clause(
        "communication.prefetch",
        "In backward, the next unit's gather is issued before the current unit computes.",
        "Otherwise communication never overlaps compute.",
        Level.SHOULD,
        feature=Feature.COMMUNICATION,
    ),
    Clause(
        "communication.many-ranks",
        "Results are right at 32 ranks.",
        "With more ranks than rows, most shards are empty.",
        feature=Feature.THREADS,
    ),
    Clause(
        "communication.large-world",
        "At 1,024 ranks, a rank holds about 1/N of the model, and traffic stays within the bound of "
        "`communication.volume`.",
        "Padding and bookkeeping can grow with the world size.",
        feature=Feature.FAKE_WORLD,
    ),
)
