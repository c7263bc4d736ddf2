"""Turns the value of `--fsdp-impl` into a checked adapter."""

from functools import cache
from types import ModuleType

from fsdp_conformance.adapters.checks import check_adapter
from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.adapters.registry import BUNDLED, known_adapters
from fsdp_conformance.imports.user_code import (
    as_setup_error,
    find_attribute,
    import_source,
    is_path,
    split_target,
)
from fsdp_conformance.spec.errors import SetupError, nearest


@cache
def load_adapter(given: str) -> Adapter:
    """Load by bundled name, entry point, `module:attr` or file path."""
    name, target = _resolve(given.strip())
    source, attribute = split_target(target)
    module = import_source(source)
    found = find_attribute(module, attribute) if attribute else _only_adapter(module, source)
    adapter = _instantiate(found, given)
    adapter.name = adapter.name or name
    check_adapter(adapter)
    return adapter


def _resolve(given: str) -> tuple[str, str]:
    """(name for reports, import target)."""
    source, attribute = split_target(given)
    if is_path(source):
        return attribute or source.rpartition("/")[2].removesuffix(".py"), given
    if attribute:
        return given, given
    known = {name.lower().replace("_", "-"): target for name, target in known_adapters().items()}
    name = given.lower().replace("_", "-")
    if name not in known:
        raise SetupError(
            f"Unknown implementation {given!r}. {nearest(name, known)} "
            "Your own adapter is named by its file (my_adapter.py) or as module:attribute."
        )
    if name in BUNDLED and (missing := BUNDLED[name].missing):
        raise SetupError(f"{name} needs {', '.join(missing)}. Install it: {BUNDLED[name].install}")
    return name, known[name]


def _only_adapter(module: ModuleType, source: str) -> object:
    values = list(vars(module).values())
    instances = [value for value in values if isinstance(value, Adapter)]
    classes = [
        value
        for value in values
        if isinstance(value, type) and issubclass(value, Adapter) and value.__module__ == module.__name__
    ]
    if len(instances) == 1:
        return instances[0]
    if len(classes) == 1:
        return classes[0]
    if not classes:
        raise SetupError(
            f"{source} defines no subclass of fsdp_conformance.Adapter. "
            "`fsdp-conformance new-adapter NAME` writes one to start from."
        )
    names = ", ".join(cls.__name__ for cls in classes)
    raise SetupError(
        f"{source} defines several adapters ({names}). Name one: {source}:{classes[-1].__name__}"
    )


def _instantiate(found: object, given: str) -> Adapter:
    if isinstance(found, Adapter):
        return found
    if not (isinstance(found, type) and issubclass(found, Adapter)):
        raise SetupError(f"{given} is {found!r}. Name a subclass or an instance of fsdp_conformance.Adapter.")
    with as_setup_error(f"{found.__name__}()"):
        return found()
