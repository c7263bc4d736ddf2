"""One run of one unit's forward, as its backward remembers it."""

import math
from dataclasses import dataclass

from .unit import Unit


@dataclass(eq=False)
class Call:
    """
    Attributes:
        parent: The call inside which this one ran.
        start, end: When it ran, on a clock that ticks at each start and end of a call.
        previous: The unit that ended last before it, and whose backward should therefore come next.
        earlier: The unit that had ended last when it began, and so is next once its backward has ended.
        continues: The call of another module of the same unit, whose backward is still to come after it.
        task: The last autograd graph task in which its backward began.
    """

    unit: Unit
    parent: "Call | None"
    start: float
    end: float = math.inf
    previous: Unit | None = None
    earlier: Unit | None = None
    continues: "Call | None" = None
    task: int | None = None
