"""Makes pytest's `xfail` work for exceptions that were raised on a rank."""

import pytest

from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.spec.errors import type_name
from fsdp_conformance.spec.verdicts import Verdict


def pass_on_xfail(item: pytest.Item, result: CaseResult, raised_types: tuple[str, ...]) -> None:
    """Raises what pytest has to see, if the rank called `pytest.xfail` or raised what the mark names."""
    __tracebackhide__ = True
    if type_name(pytest.xfail.Exception) in raised_types:
        pytest.xfail(result.message)
    if result.verdict is not Verdict.FAIL:
        return
    for mark in item.iter_markers("xfail"):
        raises = mark.kwargs.get("raises") or ()
        classes = getattr(raises, "expected_exceptions", raises)
        for cls in classes if isinstance(classes, tuple) else (classes,):
            if isinstance(cls, type) and issubclass(cls, BaseException) and type_name(cls) in raised_types:
                stand_in = cls.__new__(cls)  # its constructor may need arguments that stayed on the rank
                stand_in.args = (result.message,)
                raise stand_in
