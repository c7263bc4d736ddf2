"""`fsdp-conformance run`: pytest, pointed at the installed suites."""

from collections.abc import Sequence


def run_suites(arguments: Sequence[str]) -> int:
    import pytest

    return int(pytest.main(["-p", "fsdp_conformance.plugin", "--fsdp-installed", *arguments]))
