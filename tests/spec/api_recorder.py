"""The reference adapter, over an engine that appends each item of its API that is used to $API_USES.

An item counts when code outside the engine calls it, and an argument when it differs from its default.
"""

import enum
import inspect
import os
import sys
from contextlib import suppress
from functools import cache, wraps

import torch.distributed.fsdp as theirs

import reference_impl
from fsdp_conformance.adapters.bundled import reference


@cache
def record(item):
    with open(os.environ["API_USES"], "a") as file:
        file.write(f"{item}\n")


def record_call(name, signature, args, kwargs):
    record(name)
    record(name.partition(".")[0])
    with suppress(TypeError):  # The function itself will complain.
        for argument, value in signature.bind(*args, **kwargs).arguments.items():
            default = signature.parameters[argument].default
            if value is not default and not (isinstance(value, float) and value == default):
                record(f"{name}({argument})")
            if isinstance(value, enum.Enum):
                record(type(value).__name__)
                record(f"{type(value).__name__}.{value.name}")


def recording(name, function):
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args, **kwargs):
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(("reference_impl", __name__)):
            record_call(name, signature, args, kwargs)
        return function(*args, **kwargs)

    return call


def watch_class(name, cls):
    cls.__init__ = recording(name, cls.__init__)
    for member in vars(getattr(theirs, name, object)):
        if member[0] != "_" and inspect.isfunction(method := getattr(cls, member, None)):
            is_static = isinstance(inspect.getattr_static(cls, member), staticmethod)
            watched = recording(f"{name}.{member}", method)
            setattr(cls, member, staticmethod(watched) if is_static else watched)


for name in theirs.__all__:
    value = getattr(reference_impl, name)
    if inspect.isfunction(value):
        for module in (reference_impl, reference_impl.fsdp):
            setattr(module, name, recording(name, value))
    elif not isinstance(value, enum.EnumMeta):
        watch_class(name, value)


watch_class("AllGatherInput", reference_impl.AllGatherInput)


class RecordingAdapter(reference.ReferenceAdapter):
    pass
