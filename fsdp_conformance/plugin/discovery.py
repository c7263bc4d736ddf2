"""Points pytest at the installed suites, and at the cases that vendors have registered."""

import importlib
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

from fsdp_conformance.imports.locations import PACKAGE, SUITES

#: A vendor's entry point in this group names a module or package with cases of their own.
CASES_GROUP = "fsdp_conformance.cases"


class SuiteModule(pytest.Module):
    """Has the same name in a checkout as installed, and so leaves the name `suites` to the user."""

    def _getobj(self) -> ModuleType:
        return importlib.import_module(f"fsdp_conformance.suites.{self.path.stem}")


def add_installed_suites(config: pytest.Config) -> None:
    here = config.invocation_params.dir
    if config.args_source is pytest.Config.ArgsSource.ARGS:
        config.args = [_resolve_case_id(argument, here) for argument in config.args]
        return
    own = [] if config.getoption("fsdp_installed") else list(config.args)
    # pytest would find a checkout's suites by itself, but never those inside an environment.
    reached = SUITES.parent != PACKAGE and any(SUITES.is_relative_to((here / path).resolve()) for path in own)
    config.args = [*own, *([] if reached else [str(SUITES)]), *_vendor_cases()]


def _resolve_case_id(argument: str, here: Path) -> str:
    """A case id starts with `suites/`, wherever the suites are installed."""
    is_id = argument.partition("/")[0] == "suites" and not (here / argument.partition("::")[0]).exists()
    return f"{SUITES.parent}/{argument}" if is_id else argument


def _vendor_cases() -> list[str]:
    paths = []
    for point in metadata.entry_points(group=CASES_GROUP):
        try:
            spec = find_spec(point.module)
        except ImportError:
            spec = None
        if spec is None:
            raise pytest.UsageError(
                f"The entry point {point.name!r} in {CASES_GROUP} names no module: {point.value}"
            )
        paths += list(spec.submodule_search_locations or [str(spec.origin)])
    return paths
