# The entry point has this name too, so an installed copy is not loaded twice.
pytest_plugins = ["fsdp_conformance.plugin"]
