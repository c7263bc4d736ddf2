"""Each public name, method and optional argument of `torch.distributed.fsdp` has a case, or a reason.

This finds what no case uses. That a case sees the effect is shown by the mutants that ignore each option.
"""

import ast
import enum
import inspect
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import pytest
import tomlkit
import torch
import torch.distributed.fsdp as theirs

import reference_impl.fsdp as ours

ROOT = Path(__file__).parents[2]
REASONS = tomlkit.parse(Path(__file__).with_name("without_a_case.toml").read_text()).unwrap()
FILES = [
    *ROOT.glob("suites/*.py"),
    *ROOT.glob("fsdp_conformance/programs/*.py"),
    ROOT / "fsdp_conformance/trial/drop_in.py",
    *ROOT.glob("fsdp_conformance/adapters/bundled/fsdp[12].py"),
]
pytestmark = pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the API of torch 2.13")


def optional(function):
    """name -> position"""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return {p.name: i for i, p in enumerate(parameters) if p.default is not p.empty and p.name[0] != "_"}


def items():
    """Each item's name, the word that a case would write for it, and the method whose argument it is."""
    for name in theirs.__all__:
        value = getattr(theirs, name)
        yield name, name, None
        if isinstance(value, enum.EnumMeta):
            yield from ((f"{name}.{each}", each, None) for each in value.__members__ if each[0] != "_")
            continue
        yield from ((f"{name}({argument})", argument, None) for argument in optional(value))
        for member in vars(value) if inspect.isclass(value) else ():
            method = getattr(value, member)
            if member[0] != "_" and inspect.isfunction(method):
                yield f"{name}.{member}", member, None
                yield from (
                    (f"{name}.{member}({argument})", argument, method) for argument in optional(method)
                )


@cache
def nodes():
    return [node for file in FILES for node in ast.walk(ast.parse(file.read_text()))]


def is_used(word, method):
    if method is None:
        fields = ("id", "attr", "arg", "value")
        return any(getattr(node, field, None) == word for node in nodes() for field in fields)
    calls = [n for n in nodes() if isinstance(n, ast.Call) and getattr(n.func, "attr", "") == method.__name__]
    return any(
        len(call.args) > optional(method)[word]
        or any(isinstance(argument, ast.Starred) for argument in call.args)
        or any(keyword.arg in (word, None) for keyword in call.keywords)
        for call in calls
    )


def test_every_item_has_a_case_or_a_reason():
    unused = [name for name, word, method in items() if not is_used(word, method)]
    assert [name for name in unused if not any(fnmatch(name, pattern) for pattern in REASONS)] == []
    assert [pattern for pattern in REASONS if not any(fnmatch(name, pattern) for name in unused)] == []


def test_the_reference_engine_offers_every_item():
    def is_offered(name):
        path, _, argument = name.rstrip(")").partition("(")
        value = ours
        for part in path.split("."):
            value = getattr(value, part, None)
        if value is None or not argument:
            return value is not None
        parameters = inspect.signature(value).parameters
        return argument in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    assert [name for name, _, _ in items() if not is_offered(name)] == []
