"""Deliberately broken and deliberately different engines, which prove that the suites judge rightly.

Each is the reference engine with a small patch, and an adapter: `--fsdp-impl fsdp_conformance.mutants:NAME`.
"""

from typing import Any

from fsdp_conformance.mutants.adapter import patched_adapter
from fsdp_conformance.mutants.catalog import entries


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and name in entries():
        return patched_adapter(name, entries()[name].patch.apply())
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(entries())
