from importlib.util import find_spec

import pytest

from fsdp_conformance.plugin.options import promises_cases

MISSING = " and ".join(name for name in ("hypothesis", "jsonschema") if find_spec(name) is None)
REMEDY = f"the project's own tests need {MISSING}: pip install -e '.[test,models]'"


def chooses_cases(config):
    return config.option.keyword or promises_cases(config)


def pytest_ignore_collect(config):
    """`pytest -k suite` imports these files too, and must work without the `test` extra."""
    if not MISSING:
        return None
    if not chooses_cases(config):
        raise pytest.Collector.CollectError(f"{REMEDY}. `pytest -k suite` runs the suites alone.")
    return True


def pytest_report_collectionfinish(config):
    return [f"left out: {REMEDY}"] if MISSING and chooses_cases(config) else []


@pytest.fixture(scope="session")
def cpu_runner():
    from fsdp_conformance.ranks.runner import Runner
    from fsdp_conformance.trial.settings import Settings

    with Runner(Settings(device="cpu")) as runner:
        yield runner


@pytest.fixture
def run_case(cpu_runner):
    """Runs one method on ranks that all tests share. Keywords change the run's settings for it."""
    from dataclasses import replace

    from fsdp_conformance.authoring.description import describe

    def run(case_class, method, adapter="reference", **changes):
        if cpu_runner.settings.adapter != adapter:
            cpu_runner.use_adapter(adapter)
        cpu_runner.machines  # noqa: B018 - loaded with the usual timeout
        usual = cpu_runner.settings
        cpu_runner.settings = replace(usual, **changes)
        try:
            return cpu_runner.run(describe(case_class, method))
        finally:
            cpu_runner.settings = usual

    return run
