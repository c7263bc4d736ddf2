"""Decorators for test methods and classes. Put them below `grid` or `parameterized.expand`."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import wraps
from typing import Any, TypeVar

from parameterized import param, parameterized

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.clauses import CLAUSES
from fsdp_conformance.spec.errors import SetupError, nearest
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.spec.releases import Change
from fsdp_conformance.trial.job import Mode

T = TypeVar("T")
_ATTRIBUTE = "_fsdp_marks"


def marks_of(target: object) -> dict[str, Any]:
    return getattr(target, _ATTRIBUTE, {})


def _mark(**marks: Any) -> Callable[[T], T]:
    def decorate(target: T) -> T:
        if target is None:
            raise SetupError("Put `grid` or `parameterized.expand` above the other decorators of a case.")
        setattr(target, _ATTRIBUTE, marks_of(target) | marks)
        return target

    return decorate


def conforms(*clauses: str | Clause) -> Callable[[T], T]:
    """The clauses, of one level, that a case checks: ids from the spec, or your own `Clause`s.

    A correct-or-refused case takes a `trigger` argument, and with `False` leaves out what may be refused.
    """
    resolved = tuple(clause_by_id(clause) if isinstance(clause, str) else clause for clause in clauses)
    if len({clause.level for clause in resolved}) != 1:
        raise SetupError(f"conforms{clauses} needs clauses of exactly one level. Split the case.")

    def decorate(method: Any) -> Any:
        marked = _mark(clauses=resolved)(method)
        if (
            resolved[0].level is Level.CORRECT_OR_REFUSED
            and "trigger" not in inspect.signature(method).parameters
        ):
            raise SetupError(f"{method.__qualname__} is correct-or-refused, so give it a `trigger` argument.")
        return marked

    return decorate


def needs_features(*features: Feature) -> Callable[[T], T]:
    """`unsupported` unless the adapter claims these, besides the features of the case's clauses."""
    return _mark(features=features)


def needs_devices(count: int) -> Callable[[T], T]:
    """`not-run` unless the run has this many accelerator devices, real or simulated."""
    return _mark(min_devices=count)


def needs_extra(extra: str, module: str) -> Callable[[T], T]:
    """Part of a run only where `module`, which the package's `extra` installs, can be imported.

    The fork server imports `module` once for all ranks, so name the submodule that is slow to import.
    """
    return _mark(extra=(extra, module))


def needs_api(*names: str | Change, before: Change | None = None) -> Callable[[T], T]:
    """Applies only where the installed PyTorch has these, such as "FSDPModule.reset_iter_state".

    With `before`, it applies only to the releases from before that change.
    """
    return _mark(api=names, before=before)


def allow_time(factor: float) -> Callable[[T], T]:
    """Gives the case `factor` times the run's timeout."""
    return _mark(slowness=factor)


def in_every_setup() -> Callable[[T], T]:
    """For an installed case whose own assertions hold in any mesh and precision, and with offload.

    The `combinations` suite then runs it in those. A case that only trains a trial needs no mark.
    """
    return _mark(in_every_setup=True)


def for_pytorchs_engines() -> Callable[[T], T]:
    """For an installed case about PyTorch's tools, such as its state-dict helpers, or its private switches.

    Only PyTorch's own engines answer for those, so only their runs have the case.
    """
    return _mark(for_pytorch=True)


def fresh_process(*, log_switch: bool = False) -> Callable[[T], T]:
    """Runs in new processes that have the rendezvous variables and no process group."""
    return _mark(mode=Mode.BARE, log_switch=log_switch)


def fake_world() -> Callable[[T], T]:
    """Runs only the last rank, on a process group whose collectives move no data."""
    return _mark(mode=Mode.FAKE)


def grid(rows: Iterable[Mapping[str, Any]] = ({},), /, **axes: Iterable[Any]) -> Callable[[Any], Any]:
    """One case for each row and each combination of the axes' values, named after the values.

    `world_size` sets the number of ranks; the method need not take it as an argument.
    """
    products = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    cells = [dict(row) | product for row in rows for product in products]

    def name(method: Any, _: str, cell: Any) -> str:
        return "_".join([method.__name__, *filter(None, itertools.starmap(_label, cell.kwargs.items()))])

    def decorate(method: Any) -> Any:
        @wraps(method)
        def without_world_size(*args: Any, world_size: int = 0, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        takes_size = "world_size" in inspect.signature(method).parameters
        frame = inspect.currentframe()
        assert frame is not None and frame.f_back is not None
        cases = [param(**cell) for cell in cells]
        expand = parameterized.expand(cases, name, lambda *_: method.__doc__, namespace=frame.f_back.f_locals)
        return expand(method if takes_size else without_world_size)

    return decorate


def _label(axis: str, value: object) -> str:
    if axis == "world_size":
        return f"w{value}"
    if isinstance(value, bool):
        return axis if value else f"no_{axis}"
    if isinstance(value, int | float):
        value = f"{axis}_{value:g}"
    elif isinstance(value, Enum):
        value = value.value
    text = str(getattr(value, "__name__", value)).removeprefix("torch.")
    return re.sub(r"\W+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text)).strip("_").lower()


def clause_by_id(clause_id: str) -> Clause:
    if clause_id not in CLAUSES:
        raise SetupError(f"The spec has no clause {clause_id!r}. {nearest(clause_id, CLAUSES)}")
    return CLAUSES[clause_id]
