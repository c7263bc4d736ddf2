"""What holds whatever is combined, and at any size."""

from fsdp_conformance.spec.clause import Clause
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "combinations.any",
        "Any program made of claimed features gives the oracle's results, has no race, sends no more than "
        "its passes need, and gains neither memory nor process groups from step to step. An engine may "
        "refuse it only where another clause allows a refusal.",
        "Real bugs live where two features meet.",
        feature=Feature.COMBINATIONS,
    ),
    Clause(
        "scale.size",
        "Units of hundreds of tensors, tensors of millions of elements and models of many units give "
        "every element its own gradient.",
        "Batched kernels and chunked buffers take a different path past a limit.",
        feature=Feature.COMBINATIONS,
    ),
    Clause(
        "scale.range",
        "Gradients near either end of their dtype's range are averaged exactly, and their norm is taken "
        "in at least float32.",
        "A cast to a narrower dtype, or an extra scaling factor, makes them overflow or flush to zero.",
        feature=Feature.COMBINATIONS,
    ),
    Clause(
        "scale.every-sum",
        "The sum of a replicated parameter's gradient over tensor-parallel ranks is taken in the reduce "
        "dtype too.",
        "The user asked for that dtype so that small contributions are not lost.",
        feature=Feature.REDUCE_DTYPE,
    ),
)
