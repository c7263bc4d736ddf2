"""Accumulation, mixed precision and clipping."""

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "accumulation.synced",
        "The gradients of several microbatches add up, each averaged over the ranks exactly once.",
        "Overwriting the running total, or scaling it again, loses microbatches silently.",
    ),
    Clause(
        "accumulation.zeroing",
        "`zero_grad`, with or without `set_to_none`, clears all gradients, also those that no step has used.",
        "An engine's own gradient buffers can outlive `zero_grad`.",
    ),
    Clause(
        "accumulation.no-sync",
        "Microbatches without gradient sync, in any mix with synced ones, give the same sum as synced ones "
        "alone.",
        "Local and reduced gradients live in different buffers, and one is easily dropped.",
        feature=Feature.NO_SYNC,
    ),
    Clause(
        "accumulation.reduce-dtype",
        "Synced gradients accumulate in at least the reduce dtype.",
        "In bfloat16, 512 + 1 + 1 is 512.",
        feature=Feature.REDUCE_DTYPE,
    ),
    Clause(
        "accumulation.local-dtype",
        "Gradients that wait for a sync accumulate in the reduce dtype too.",
        "Long accumulation in bfloat16 drops the later microbatches.",
        Level.SHOULD,
        feature=Feature.REDUCE_DTYPE,
    ),
    Clause(
        "precision.parity",
        "Mixed-precision training is as accurate as plain PyTorch in the same dtypes, and each forward uses "
        "the latest update.",
        "A stale low-precision copy, or a scale error, hides in the noise of a loss curve.",
        feature=Feature.MIXED_PRECISION,
    ),
    Clause(
        "precision.param-dtype",
        "Every unit computes in the parameter dtype, in training and in evaluation.",
        "A unit that ignores the policy costs memory and time without any sign.",
        feature=Feature.MIXED_PRECISION,
    ),
    Clause(
        "precision.master-weights",
        "Updates too small for the parameter dtype survive in the master weights and in the full state.",
        "Otherwise training stalls once the learning rate has decayed.",
        feature=Feature.MIXED_PRECISION,
    ),
    Clause(
        "precision.reduction-range",
        "A float16 reduction over four ranks gives the exact mean of gradients from the smallest normal "
        "value up to three eighths of the largest.",
        "Summing before dividing overflows as the world size grows.",
        feature=Feature.MIXED_PRECISION,
    ),
    Clause(
        "precision.wire-dtype",
        "Parameters are communicated in the parameter dtype, and gradients in the reduce dtype.",
        "Halving the traffic is one of the main reasons to use mixed precision.",
        Level.SHOULD,
        feature=Feature.MIXED_PRECISION,
    ),
    Clause(
        "precision.reduce-dtype",
        "Gradients are summed across ranks in the reduce dtype.",
        "A float32 reduction that is done in bfloat16 loses the smaller ranks' gradients.",
        feature=Feature.REDUCE_DTYPE,
    ),
    Clause(
        "precision.buffer-dtype",
        "Buffers take the buffer dtype, and keep full precision when none is set.",
        "Running statistics in 16 bits stop changing, because small updates are rounded away.",
        feature=Feature.BUFFER_DTYPE,
    ),
    Clause(
        "precision.output-dtype",
        "Floating-point outputs have the output dtype.",
        "The loss is computed from the outputs, so their dtype limits its accuracy.",
        feature=Feature.OUTPUT_DTYPE,
    ),
    Clause(
        "precision.inputs",
        "Floating-point inputs are cast, positional, keyword or nested; integers are not.",
        "Token ids above 256 do not survive bfloat16.",
        feature=Feature.INPUT_CAST,
    ),
    Clause(
        "precision.per-unit",
        "A unit's own policy applies to that unit and to no other.",
        "Norms and routers are kept in float32 on purpose.",
        feature=Feature.UNIT_PRECISION,
    ),
    Clause(
        "precision.loss-scaling",
        "Loss scaling does not change the update. An overflow on any one rank skips the step and lowers the "
        "scale on all.",
        "An overflow can land in a single rank's shard, and the ranks then drift apart.",
        feature=Feature.LOSS_SCALING,
    ),
    Clause(
        "clipping.norm",
        "Clipping returns the 1-norm or 2-norm of all gradients together, and scales by it only above the "
        "limit.",
        "A norm of one shard, or one that counts replicas twice, clips by the wrong factor.",
        feature=Feature.CLIPPING,
    ),
    Clause(
        "clipping.infinity-norm",
        "The infinity norm is the largest magnitude on any rank.",
        "This norm needs a maximum where the others need a sum, and an empty shard has no maximum.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.CLIPPING,
    ),
    Clause(
        "clipping.non-finite",
        "A non-finite gradient on one rank gives a non-finite norm on every rank.",
        "Training loops use the norm to skip bad steps, and all ranks must skip the same ones.",
        feature=Feature.CLIPPING,
    ),
    Clause(
        "clipping.error-if-nonfinite",
        "When an error is asked for, a non-finite norm raises on every rank and no weight changes.",
        "Otherwise the step writes non-finite values into the weights.",
        feature=Feature.CLIPPING,
    ),
)
