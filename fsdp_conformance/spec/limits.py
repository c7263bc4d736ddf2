"""The limits of a design that an adapter can declare, to get a verdict on all that they leave."""

from enum import Enum


class Limit(str, Enum):
    """For `Adapter.limits`. A case that is about what a limit rules out is `unsupported`."""

    #: No unit but the root may contain another.
    NO_NESTED_UNITS = "no-nested-units"
    #: Unsharded weights are always bfloat16 or float16. The optimizer's own are still float32.
    HALF_PRECISION_ONLY = "half-precision-only"
    #: The parameters have the `_foreach` operators of an optimizer's step, and not those for one tensor.
    FOREACH_STEPS_ONLY = "foreach-steps-only"

    def __str__(self) -> str:
        return self.value
