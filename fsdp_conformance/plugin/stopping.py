"""Ends a run whose set-up proves bad during collection, with one message and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from fsdp_conformance.spec.errors import SetupError


@contextmanager
def stopping_on_bad_setup(config: pytest.Config, items: list[pytest.Item]) -> Iterator[None]:
    try:
        yield
    except (SetupError, pytest.UsageError) as error:
        if not hasattr(config, "workerinput"):
            raise pytest.UsageError(str(error)) from None
        # pytest-xdist takes a worker's exception for a crash, but shows equal collection errors once.
        items.clear()
        report = pytest.CollectReport("fsdp-conformance", "failed", str(error), None)
        config.hook.pytest_collectreport(report=report)
