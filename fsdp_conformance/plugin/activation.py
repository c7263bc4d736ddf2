"""Registers the parts of the plugin that this pytest process needs."""

from dataclasses import replace

import pytest

from fsdp_conformance.plugin.execution import Execution
from fsdp_conformance.plugin.nodes import given_nodes
from fsdp_conformance.plugin.options import Options, as_usage_error, promises_cases
from fsdp_conformance.plugin.recording import Recording
from fsdp_conformance.plugin.termination import Termination
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.expectations import load_expectations


def activate(config: pytest.Config) -> Recording:
    with as_usage_error():
        options = Options.read(config)
        expectations = None if options.expect is None else load_expectations(options.expect)
        if expectations is not None:
            options = replace(options, settings=replace(options.settings, known_causes=expectations.causes))
        recording = Recording(config, options, expectations)
    # Under pytest-xdist, the workers execute and the controller records.
    is_worker = hasattr(config, "workerinput")
    if not is_worker:
        config.pluginmanager.register(recording, "fsdp-conformance-recording")
        config.pluginmanager.register(Termination(config), "fsdp-conformance-termination")
    if not config.pluginmanager.hasplugin("dsession"):
        execution = Execution(config, options, expectations, recording)
        config.pluginmanager.register(execution.collection, "fsdp-conformance-collection")
        config.pluginmanager.register(execution, "fsdp-conformance-execution")
    elif promises_cases(config):
        _check_for_workers(config, options)
    return recording


def _check_for_workers(config: pytest.Config, options: Options) -> None:
    """Meet a bad set-up once, and build `sim` once, rather than in every worker."""
    with as_usage_error(), Runner(options.settings, given_nodes(config)) as runner:
        runner.machines  # noqa: B018
