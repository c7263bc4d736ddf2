"""What holds whatever is combined, and at any size."""

from fsdp_conformance.spec.clause import Clause
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "combinations.any",
        "Any program made of claimed features gives the oracle's results, has no race, sends no more than "
        "its passes need, and gains neither memory nor process groups from step to step. It may be "
        "refused only for something that another clause lets an engine refuse.",
        "Real bugs live where two features meet.",
        feature=Feature.COMBINATIONS,
    ),
)
