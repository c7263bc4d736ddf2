"""Marks the exceptions that come from the harness's own reading of an implementation's state."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def harness_reading() -> Iterator[None]:
    """A user's loop would not make the calls in here, so an exception from them is no refusal."""
    try:
        yield
    except Exception as error:
        vars(error)["_fsdp_from_reading"] = True
        raise


def came_from_reading(error: BaseException) -> bool:
    return "_fsdp_from_reading" in vars(error)
