"""Whole jobs: trainers, and real models."""

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "trainer.flow",
        "After fitting, the full state loads into an unwrapped model, and both give the same validation, "
        "test and prediction results.",
        "This is the path of nearly every real job.",
    ),
    Clause(
        "trainer.sync-batchnorm",
        "`SyncBatchNorm` normalises over all ranks' batches.",
        "Its collectives interleave with the engine's own.",
        feature=Feature.BACKEND,
    ),
    Clause(
        "trainer.foreign-optimizer",
        "An optimizer that was given the parameters from before wrapping still trains the model.",
        "Otherwise the job runs to its end and learns nothing.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.LATE_CHANGES,
    ),
    Clause(
        "trainer.lightning",
        "Under Lightning's `Trainer`, fitting and resuming give one process's weights, and validation, test "
        "and prediction are right from the live model and from a checkpoint.",
        "The strategy decides what is wrapped, saved and restored, and does so again for each stage.",
        feature=Feature.LIGHTNING,
    ),
    Clause(
        "trainer.lightning-sync-batchnorm",
        "With `Trainer(sync_batchnorm=True)`, batch norms normalise over all ranks' batches.",
        "A strategy that ignores the flag silently trains a different model.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.LIGHTNING,
    ),
    Clause(
        "trainer.lightning-accelerator",
        "A `Trainer` that is told to use the CPU trains correctly.",
        "A strategy that needs an accelerator should say so before it starts.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.LIGHTNING,
    ),
    Clause(
        "trainer.lightning-options",
        "The `Trainer`'s precision becomes every unit's policy unless the strategy has its own. Offload is "
        "taken as a bool or an object, and activation checkpointing as one class or several.",
        "An option that is dropped on its way to the engine changes speed and memory, and raises nothing.",
        feature=Feature.LIGHTNING_OPTIONS,
    ),
    Clause(
        "models.architectures",
        "Llama, GPT-2, T5 and a mixture of experts train and resume as in one process.",
        "Real models combine ties, caches, keyword inputs and dataclass outputs.",
        feature=Feature.MODELS,
    ),
    Clause(
        "models.compiled",
        "Compiled units train as in one process.",
        "A compiled graph can capture a parameter's freed storage.",
        feature=Feature.COMPILE,
    ),
    Clause(
        "models.yours",
        "The model given with `--fsdp-model` trains as in one process, is sharded, and survives a "
        "checkpoint.",
        "No fixed set of models covers every architecture.",
        feature=Feature.MODELS,
    ),
)
