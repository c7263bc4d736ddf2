"""What today's training stacks do with an engine, and the backend under it."""

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "experts.gradients",
        "The gradients of experts on a mesh of their own are the mean over all ranks' batches.",
        "An expert's gradient already holds its group's tokens, so a mean over its own mesh is too large.",
        feature=Feature.EXPERTS,
    ),
    Clause(
        "experts.clipping",
        "The clipping norm counts each element once, over both meshes.",
        "A norm that is gathered over one mesh leaves experts out, or counts them twice.",
        feature=Feature.EXPERTS,
    ),
    Clause(
        "experts.checkpoint",
        "A checkpoint holds every expert, and with resharding loads at another degree of expert parallelism.",
        "Ranks hold different experts under one name.",
        feature=Feature.EXPERTS,
    ),
    Clause(
        "experts.idle",
        "A step in which some experts, or all those of a rank, get no token trains the others correctly.",
        "A rank with no expert gradient must still take part in everything else.",
        feature=Feature.EXPERTS,
    ),
    Clause(
        "token_loss.large-batch",
        "With unequal numbers of tokens over ranks and microbatches, none included, the update is that of "
        "one large batch.",
        "A mean of per-batch means gives too much weight to the tokens of short batches.",
        feature=Feature.TOKEN_LOSS,
    ),
    Clause(
        "finetuning.lora",
        "PEFT's adapters, in units of their own, train and resume as in one process. Over a bfloat16 base "
        "they stay in float32.",
        "Rounded to the base's dtype, small updates vanish.",
        feature=Feature.FINETUNING,
    ),
    Clause(
        "finetuning.mixed-units",
        "Adapters train correctly in one unit with their frozen base, and over a base of integer codes.",
        "A unit with one buffer has one dtype, and one `requires_grad`.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.FINETUNING,
    ),
    Clause(
        "finetuning.adapters-off",
        "With its adapters switched off a model computes as its base does, and afterwards they train again.",
        "The switch changes `requires_grad`, and leaves prefetched units unused.",
        feature=Feature.FINETUNING,
    ),
    Clause(
        "finetuning.merging",
        "Merging the adapters into the base, in a copy or where shapes allow in place, does not change the "
        "model's outputs.",
        "Merging writes to frozen weights, of which an engine may keep a gathered copy.",
        feature=Feature.FINETUNING,
    ),
    Clause(
        "finetuning.average",
        "A second sharded model that averages the first one's parameters in place computes with the average.",
        "The averaged model has no backward and no step, which is when an engine would refresh its copies.",
        feature=Feature.FINETUNING,
    ),
    Clause(
        "export.async-save",
        "A save in the background holds the model and optimizer of the moment at which it began.",
        "A writer that reads the live tensors saves a mixture of steps.",
        feature=Feature.ASYNC_SAVE,
    ),
    Clause(
        "export.safetensors",
        "`from_pretrained` loads every weight of a full state that `save_pretrained` has written.",
        "The writer takes tensors that share memory for tied ones, and drops them.",
        feature=Feature.EXPORT,
    ),
    Clause(
        "export.streaming",
        "The full state after each step has that step's weights, and keeps them through a later forward.",
        "An inference copy that gets stale or recycled tensors samples from another policy.",
        feature=Feature.EXPORT,
    ),
    Clause(
        "optimizer.whole-matrices",
        "Optimizers that multiply full matrices, or keep statistics of rows and columns, update as in one "
        "process.",
        "On a piece of a matrix they compute something else, and raise nothing.",
        feature=Feature.WHOLE_SHAPES,
    ),
    Clause(
        "hybrid.pipeline",
        "Sharded stages under a pipeline schedule train as the unsplit model does in one process.",
        "Several forwards are open at once, and their backwards come in between later forwards.",
        feature=Feature.PIPELINE,
    ),
    Clause(
        "hybrid.context-parallel",
        "Training is correct on a mesh into which the ranks that share a sequence are folded.",
        "Such a mesh is a flattened view of another, whose own dimensions hold only some of the ranks.",
        feature=Feature.CONTEXT_PARALLEL,
    ),
    Clause(
        "precision.float8-gather",
        "With torchao's float8 all-gather, a weight travels as one byte, and training gives the same bits as "
        "casting after the gather.",
        "Each rank casts its own shard, with a scale that all must share.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "collectives.copies",
        "The backend's all-gather and broadcast copy every dtype exactly: in place, asynchronously, and at "
        "any size.",
        "No engine can give correct results on a faulty backend.",
        feature=Feature.BACKEND,
    ),
    Clause(
        "collectives.reductions",
        "The backend's reduce-scatter and all-reduce give the exact sum, average, maximum and minimum: in "
        "place, asynchronously, and at any size.",
        "Backends change algorithm with the size, and one of them may be wrong.",
        feature=Feature.BACKEND,
    ),
    Clause(
        "collectives.scaled-sum",
        "The backend's reduce-scatter and all-reduce support `PREMUL_SUM`.",
        "`fully_shard` uses it for a custom divide factor, unless it is told to sum.",
        Level.SHOULD,
        feature=Feature.BACKEND,
    ),
)
