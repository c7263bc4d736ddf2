"""Whose code raised an exception. It goes by functions, since an engine may share its adapter's file."""

import dis
import inspect
import re
import traceback
from collections.abc import Iterator
from enum import Enum
from types import CodeType
from typing import Any, cast

import torch

from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.imports.locations import PACKAGE, SUITES
from fsdp_conformance.trial.drive import Drive

_ADAPTERS = str(PACKAGE / "adapters")
_SLIPS = (NameError, AttributeError, TypeError, ImportError)
#: The few kernels that notice freed storage say this. The others read it, and crash or compute with garbage.
_FREED_STORAGE = re.compile(r"out of bounds for storage of size 0\b|its data is not allocated yet")
_WRONG_CALL = re.compile(
    r"\(\) (got an unexpected keyword|got multiple values|got some positional-only"
    r"|missing \d+ required|takes .* given)"
)
_FAILED_LOOK_UP = ("__getattr__", "__getitem__")
#: No adapter offers these, so a case calls them itself, and the engine's hooks run inside.
_PAST_THE_ADAPTER = frozenset({torch.autograd.grad.__code__, Drive.accumulate_by.__code__})


class Origin(Enum):
    #: The exception passed no adapter: the case, the harness, or an API that the case called itself.
    ELSEWHERE = "elsewhere"
    ADAPTER = "adapter"
    IMPLEMENTATION = "implementation"


def origin_of(error: BaseException, adapter: Adapter) -> Origin:
    own = set(_adapter_code(adapter))
    # The harness's own adapters are whole files, with their functions.
    own_files = {code.co_filename for code in own if is_harness(code.co_filename)}

    def is_own(code: CodeType) -> bool:
        return code in own or code.co_filename in own_files or code.co_filename.startswith(_ADAPTERS)

    stack = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    entered = next((index for index, code in enumerate(stack) if is_own(code)), None)
    if entered is None:
        return Origin.ELSEWHERE if _PAST_THE_ADAPTER.isdisjoint(stack) else Origin.IMPLEMENTATION
    while not is_own(stack[-1]) and _only_passes_on(stack[-1], error):
        stack.pop()
    foreign = [code for code in stack[entered:] if not is_own(code)]
    if is_slip(error):
        files = {code.co_filename for code in own}
        foreign = [code for code in foreign if not (code.co_filename in files and _is_function(code))]
    return Origin.IMPLEMENTATION if foreign else Origin.ADAPTER


def is_harness(file: str) -> bool:
    return file.startswith(str(PACKAGE)) and not file.startswith(str(SUITES))


def is_slip(error: BaseException) -> bool:
    """Whether Python raised it over a mistake in the code, rather than a `raise` statement on purpose."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not isinstance(error, _SLIPS):
        return False
    code = last.tb_frame.f_code
    return dis.opname[code.co_code[last.tb_lasti]] != "RAISE_VARARGS" or code.co_name == "__getattr__"


def reads_freed_storage(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _FREED_STORAGE.search(str(error)) is not None


def _only_passes_on(code: CodeType, error: BaseException) -> bool:
    """A decorator that hands on a wrong call, or a look-up of a wrong name: the fault is its caller's."""
    if isinstance(error, TypeError):
        return bool(code.co_flags & inspect.CO_VARKEYWORDS and _WRONG_CALL.search(str(error)))
    if isinstance(error, ImportError):
        return "importlib" in code.co_filename
    return isinstance(error, AttributeError | KeyError) and code.co_name in _FAILED_LOOK_UP


def _is_function(code: CodeType) -> bool:
    """As opposed to a method. An adapter's helpers are functions, and an engine is made of classes."""
    return code.co_varnames[:1] not in (("self",), ("cls",), ("ctx",))


def _adapter_code(adapter: Adapter) -> Iterator[CodeType]:
    classes: list[type] = [Sharded]
    for cls in classes:
        classes += cls.__subclasses__()
    for cls in (*classes, *type(adapter).__mro__):
        for member in vars(cls).values():
            function = getattr(member, "fget", None) or getattr(member, "func", member)
            if isinstance(function, staticmethod | classmethod) or inspect.isfunction(function):
                yield from _with_nested(getattr(inspect.unwrap(cast(Any, function)), "__code__", None))


def _with_nested(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _with_nested(constant)
