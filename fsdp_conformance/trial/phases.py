"""Marks an exception with what the trial was doing, where that changes what it means."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum


class Phase(Enum):
    #: The harness reads the state. A user's loop would not, so an exception from that is no refusal.
    READING = "reading"
    #: The optimizer steps.
    STEP = "step"


@contextmanager
def during(phase: Phase) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        vars(error)["_fsdp_phase"] = phase
        raise


def phase_of(error: BaseException) -> Phase | None:
    return vars(error).get("_fsdp_phase")
