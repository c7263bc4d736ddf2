import pytest


@pytest.fixture(scope="session")
def cpu_runner():
    from fsdp_conformance.ranks.runner import Runner
    from fsdp_conformance.settings import Settings

    with Runner(Settings(device="cpu")) as runner:
        yield runner


@pytest.fixture
def run_case(cpu_runner):
    """Runs one method on ranks that all tests share. Keywords change the run's settings for it."""
    from dataclasses import replace

    from fsdp_conformance.ranks.description import describe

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
