import pytest


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # Not `pytest_plugins`, which is an error in runs that start outside the checkout.
    pluginmanager.import_plugin("fsdp_conformance.plugin")
