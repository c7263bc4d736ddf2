"""What the runner needs to know about a test method, read from its class and its marks."""

import inspect
import sys
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fsdp_conformance.adapters.namespace import torch_has
from fsdp_conformance.authoring.marks import marks_of
from fsdp_conformance.imports.locations import SUITES
from fsdp_conformance.programs.program import Program
from fsdp_conformance.programs.rows import Rows
from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.spec.versions import in_version
from fsdp_conformance.trial.job import CaseAddress, Mode


@dataclass(frozen=True)
class Case:
    id: str
    suite: str
    address: CaseAddress
    world_size: int
    mode: Mode
    clauses: tuple[Clause, ...]
    features: frozenset[Feature]
    min_devices: int
    #: How many times the run's timeout it gets.
    slowness: float
    log_switch: bool
    #: The extra of this package that it needs and that is not installed.
    missing_extra: str | None
    #: The module for which it needs an extra.
    extra_module: str | None = None
    #: The part of PyTorch's API that it is about, if the installed PyTorch does not have that.
    missing_api: str | None = None
    #: What a generated case runs. The runner shrinks it if it fails.
    program: Program | None = None
    #: Only PyTorch's own engines answer for its subject.
    is_for_pytorch: bool = False

    @property
    def is_bundled(self) -> bool:
        return bool(self.suite) and _real_folder(self.address.file) == SUITES

    @property
    def trigger(self) -> bool | None:
        """The `CaseJob.trigger` that plays the whole case."""
        return True if self.level is Level.CORRECT_OR_REFUSED else None

    @property
    def row(self) -> int | None:
        """For a case of the `combinations` suite, which of the run's programs it takes."""
        return self._number_after("row")

    @property
    def portion(self) -> int | None:
        """For a case of that suite, which part of the hand-written scenarios it runs in other set-ups."""
        return self._number_after("scenarios")

    def _number_after(self, word: str) -> int | None:
        kind, _, number = getattr(self.program, "name", "").partition("_")
        return int(number) if kind == word and self.is_bundled else None

    def fitted(self, rows: Rows) -> "Case":
        """With the program that it runs for this implementation, if it is such a case."""
        if self.row is None or rows.strength(self.row) is None:
            return self
        program = replace(rows.fitted(rows.programs(self.row)[0][0]), name=f"row_{self.row}")
        return replace(self, program=program, world_size=program.world_size)

    @property
    def lacks(self) -> str | None:
        """What must be installed for it to be part of a run."""
        if self.missing_api:
            return f"a torch that has {self.missing_api}"
        return self.missing_extra and f"the extra [{self.missing_extra}]"

    def in_spec(self, version: int) -> bool:
        """Someone's own cases belong to every version."""
        return not self.is_bundled or in_version(version, self.id)

    @property
    def level(self) -> Level:
        return self.clauses[0].level if self.clauses else Level.MUST


def describe(case_class: Any, method_name: str, node_id: str | None = None) -> Case:
    """`node_id` is pytest's id; cases in a folder named `suites` get one that is the same anywhere."""
    method = getattr(case_class, method_name)
    file = Path(sys.modules[case_class.__module__].__file__ or "")
    marks = marks_of(case_class) | marks_of(method)
    clauses: tuple[Clause, ...] = marks.get("clauses", ())
    suite, case_id = "", node_id or f"{file.name}::{case_class.__qualname__}::{method_name}"
    if file.parent.name == "suites":
        suite = file.stem.removeprefix("test_")
        case_id = f"suites/{file.name}::{case_class.__qualname__}::{method_name}"
    extra, extra_module = marks.get("extra", (None, None))
    mode = marks.get("mode", case_class._mode)
    features = {clause.feature for clause in clauses if clause.feature} | set(marks.get("features", ()))
    program = grid_values(method).get("program")
    program = program if isinstance(program, Program) else None
    return Case(
        id=case_id,
        suite=suite,
        address=CaseAddress(case_class.__module__, str(file), case_class.__qualname__, method_name),
        world_size=_world_size(case_class, method_name, case_id) if program is None else program.world_size,
        program=program,
        mode=mode,
        clauses=clauses,
        features=frozenset(features),
        min_devices=marks.get("min_devices", 0),
        slowness=marks.get("slowness", 1.0),
        log_switch=marks.get("log_switch", False),
        missing_extra=extra if extra and not find_spec(extra_module.partition(".")[0]) else None,
        extra_module=extra_module,
        missing_api=_missing_api(marks),
        is_for_pytorch=marks.get("for_pytorch", False),
    )


def _missing_api(marks: dict[str, Any]) -> str | None:
    if marks.get("before") and torch_has(marks["before"]):
        return f"the behaviour from before {marks['before'].release}"
    return next((str(name) for name in marks.get("api", ()) if not torch_has(name)), None)


def is_abstract(case_class: Any) -> bool:
    """Whether it leaves the world size to its subclasses, which then run its tests."""
    return bool(case_class.__subclasses__()) and _declared_size(case_class, "runTest") is None


def _declared_size(case_class: Any, method_name: str) -> Any:
    if not isinstance(case_class.world_size, property):
        return case_class.world_size
    try:
        return case_class(method_name).world_size
    except NotImplementedError:
        return None
    except Exception as error:
        raise SetupError(
            f"{case_class.__qualname__}.world_size raised {type(error).__name__}: {error}. It is read in "
            "pytest's own process, which has no device. Give it a number."
        ) from None


def _world_size(case_class: Any, method_name: str, case_id: str) -> int:
    given = grid_values(getattr(case_class, method_name))
    size = given["world_size"] if "world_size" in given else _declared_size(case_class, method_name)
    if not isinstance(size, int) or size < 1:
        raise SetupError(f"{case_id}: world_size is {size!r}. Make it a whole number of at least 1.")
    return size


def grid_values(method: Any) -> dict[str, Any]:
    """The arguments that `grid` or `parameterized.expand` bound to this method, by name."""
    method = inspect.unwrap(method)
    if not hasattr(method, "place_as"):
        return {}
    bound = inspect.getclosurevars(method).nonlocals["p"]
    names = list(inspect.signature(method.place_as).parameters)[1:]
    return dict(zip(names, bound.args, strict=False)) | dict(bound.kwargs)


@cache
def _real_folder(file: str) -> Path:
    return Path(file).resolve().parent


def written_name(case: Case) -> str:
    """The method's name in its file, before a grid added its values."""
    return str(written_method(case).__name__)


def written_method(case: Case) -> Any:
    method = getattr(_class_of(case), case.address.method)
    return inspect.unwrap(getattr(method, "place_as", method))


def names_used(case: Case) -> frozenset[str]:
    """The attributes and globals in its method, and in what this calls in the same file."""
    return _names_used(_class_of(case), written_method(case))


def looks_for_races(case: Case) -> bool:
    return case.program is not None or bool(names_used(case) & {"check_timing_independence", "overlaps"})


def _class_of(case: Case) -> Any:
    return getattr(sys.modules[case.address.module], case.address.class_name)


@cache
def _names_used(case_class: Any, method: Any) -> frozenset[str]:
    names: set[str] = set()
    pending = [method.__code__]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if inspect.iscode(constant)]
        for name in set(code.co_names) - names:
            names.add(name)
            called = inspect.getattr_static(case_class, name, None) or method.__globals__.get(name)
            if inspect.isfunction(called) and called.__module__ == method.__module__:
                pending.append(called.__code__)
    return frozenset(names)
