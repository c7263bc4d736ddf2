"""Describes what the installed version offers to programs: names, arguments, options and ids."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import pkgutil
from unittest import mock

#: Their public names are promised, with their arguments.
MODULES = (
    *(f"fsdp_conformance{name}" for name in ("", ".models", ".sim", ".cli", ".plugin", ".fuzz.clauses")),
    *(f"fsdp_conformance.adapters.{name}" for name in ("fsdp1", "fsdp2", "reference")),
    "reference_impl",
)
_OURS = ("fsdp_conformance", "reference_impl")


def public_names(module):
    if hasattr(module, "__all__"):
        return list(module.__all__)
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (getattr(value, "__module__", "") == module.__name__ or name.isupper())
    ]


def arguments(function):
    """[name, kind, the default or None if there is none] for each."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an exception with no constructor of its own
        return []
    return [[p.name, p.kind.name, _default(p.default)] for p in parameters]


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    return repr(value) if isinstance(value, bool | int | float | str | enum.Enum | None) else "..."


def describe(name, value):
    """Dotted name -> arguments, or the value of an enum's member, or None, for `value` and its members."""
    if isinstance(value, enum.EnumMeta):
        return {name: None} | {f"{name}.{member.name}": str(member.value) for member in value}
    found = {name: arguments(value) if inspect.isfunction(value) or inspect.isclass(value) else None}
    if inspect.isclass(value):
        own = [cls for cls in value.__mro__ if cls.__module__.startswith(_OURS)]
        members = {member for cls in own for member in vars(cls) if not member.startswith("_")}
        for member in sorted(members):
            attribute = inspect.getattr_static(value, member)
            found[f"{name}.{member}"] = arguments(attribute) if inspect.isfunction(attribute) else None
        if dataclasses.is_dataclass(value):
            found |= {f"{name}.{field.name}": None for field in dataclasses.fields(value)}
    return found


def names():
    found = {}
    for path in MODULES:
        module = importlib.import_module(path)
        for name in public_names(module):
            found |= describe(f"{path}:{name}", getattr(module, name))
    return found


def command_options(command):
    from fsdp_conformance import cli

    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        cli.main([command])
    (commands,) = [a for a in parse.call_args[0][0]._actions if isinstance(a, argparse._SubParsersAction)]
    return [flag for action in commands.choices[command]._actions for flag in action.option_strings]


def options():
    from fsdp_conformance import plugin

    parser = mock.Mock()
    plugin.pytest_addoption(parser)
    commands = ("doctor", "spec", "new-adapter", "mutants", "fuzz", "report", "compare", "gate", "expect")
    return {
        "pytest": [call.args[0] for call in parser.getgroup().addoption.call_args_list],
        "ini": [call.args[0] for call in parser.addini.call_args_list],
    } | {command: command_options(command) for command in commands}


def ids():
    from fsdp_conformance.catalog import suite_cases

    from fsdp_conformance import mutants
    from fsdp_conformance.adapters.registry import BUNDLED
    from fsdp_conformance.spec.clauses import CLAUSES

    return {
        "cases": {case.id: [clause.id for clause in case.clauses] for case in suite_cases()},
        "clauses": {clause.id: f"{clause.level} {clause.profile}" for clause in CLAUSES.values()},
        "adapters": list(BUNDLED),
        "mutants": dir(mutants),
    }


def claims():
    """The features that a subclass of each base claims if it says nothing."""
    import fsdp_conformance

    bases = {name: getattr(fsdp_conformance, name) for name in ("Adapter", "FSDP1Adapter", "FSDP2Adapter")}
    return {name: sorted(map(str, type("Vendor", (base,), {})().features)) for name, base in bases.items()}


def modules():
    import fsdp_conformance

    found = pkgutil.walk_packages(fsdp_conformance.__path__, "fsdp_conformance.")
    return sorted(module.name for module in found if not module.name.endswith("__main__"))
