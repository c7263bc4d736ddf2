"""Offload, memory, streams and out-of-tree backends."""

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "cpu_offload.parity",
        "With offload, training is correct however the model was initialised and wrapped.",
        "Each way of initialising and wrapping moves parameters to the device by a different path.",
        feature=Feature.CPU_OFFLOAD,
    ),
    Clause(
        "cpu_offload.placement",
        "With offload, parameters, gradients and optimizer state of every unit are on the CPU between steps.",
        "A nested unit that ignores the setting still trains, so nothing else would show it.",
        feature=Feature.CPU_OFFLOAD,
    ),
    Clause(
        "cpu_offload.off",
        "Without offload, training is correct for each way of wrapping, and all state stays on the device.",
        "A model whose state is left on the CPU still trains, only more slowly.",
        feature=Feature.CPU_OFFLOAD,
    ),
    Clause(
        "cpu_offload.moved-after",
        "An offloaded model that is moved to the device after wrapping trains correctly.",
        "Moving the model to the device contradicts the offload setting.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.CPU_OFFLOAD,
    ),
    Clause(
        "cpu_offload.accumulation",
        "Offloaded gradients accumulate over microbatches.",
        "A copy to the CPU can overwrite the earlier gradients instead of adding to them.",
        feature=Feature.CPU_OFFLOAD,
    ),
    Clause(
        "cpu_offload.combined",
        "CPU offload also trains correctly with clipping, mixed precision, frozen units and checkpoints.",
        "Each of them touches shards that are now on another device.",
        feature=Feature.CPU_OFFLOAD,
    ),
    Clause(
        "memory.at-rest",
        "Between steps the device holds little more than the rank's shards.",
        "One unsharded unit per layer that is never freed undoes the sharding.",
        feature=Feature.BOUNDED_MEMORY,
    ),
    Clause(
        "memory.peak",
        "Forward, backward and step each need only a few unsharded units beyond the shards and activations.",
        "The peak decides whether a model fits.",
        feature=Feature.BOUNDED_MEMORY,
    ),
    Clause(
        "memory.depth",
        "The memory needed beyond shards and activations does not grow with the model's depth, in any mode "
        "that does not keep unsharded tensors by design.",
        "A buffer per layer is invisible in a small test and fatal in a large model.",
        feature=Feature.BOUNDED_MEMORY,
    ),
    Clause(
        "memory.steady",
        "Memory does not grow from step to step.",
        "A slow leak ends a job after hours.",
        feature=Feature.BOUNDED_MEMORY,
    ),
    Clause(
        "memory.released",
        "Deleting the model and its optimizer returns their memory.",
        "Sweeps and pipelines build many models in one process.",
        feature=Feature.BOUNDED_MEMORY,
    ),
    Clause(
        "streams.ordered",
        "No result depends on timing: every use of memory waits for the stream or copy that produces it, "
        "and memory is not reused while a stream needs it.",
        "Races corrupt gradients rarely, and mostly at scale.",
        feature=Feature.STREAMS,
    ),
    Clause(
        "streams.compute-stream",
        "No result depends on timing when the model runs on a stream other than the default one.",
        "Engines tend to wait for the default stream by name.",
        feature=Feature.STREAMS,
    ),
    Clause(
        "backend.kernels",
        "Factory ops, arithmetic and convolution, forward and backward, reach the device's own kernels with "
        "unsharded shapes.",
        "A new backend is validated by what actually runs on it.",
        feature=Feature.BACKEND,
    ),
    Clause(
        "backend.no-fallback",
        "Without offload, nothing is computed or left on the CPU.",
        "Code with a hard-coded device still works, but slowly, because tensors are copied silently.",
        feature=Feature.BACKEND,
    ),
)
