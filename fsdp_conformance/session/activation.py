"""Registers the parts of the plugin that this pytest process needs."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from fsdp_conformance.errors import SetupError
from fsdp_conformance.options import Options
from fsdp_conformance.report.expectations import load_expectations


@contextmanager
def as_usage_error() -> Iterator[None]:
    """pytest shows a `UsageError` as one message, without a traceback, and exits with status 4."""
    try:
        yield
    except SetupError as error:
        raise pytest.UsageError(str(error)) from None


def activate(config: pytest.Config) -> object:
    """Returns the recording plugin."""
    from fsdp_conformance.session.execution import Execution
    from fsdp_conformance.session.recording import Recording

    with as_usage_error():
        options = Options.read(config)
        expectations = None if options.expect is None else load_expectations(options.expect)
        recording = Recording(config, options, expectations)
        # Under pytest-xdist, the workers execute and the controller records.
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(recording, "fsdp-conformance-recording")
        execution = Execution(config, options, expectations, recording)
        if config.getoption("dist", "no") == "no" or hasattr(config, "workerinput"):
            config.pluginmanager.register(execution, "fsdp-conformance-execution")
        else:
            execution.check_only()
    return recording
