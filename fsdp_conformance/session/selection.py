"""Applies `--fsdp-suite`, `--fsdp-profile` and `--fsdp-model`, and says how a run was narrowed."""

from collections.abc import Collection

import pytest

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.errors import SetupError, nearest
from fsdp_conformance.programs.covering import one_of_each, stored_programs
from fsdp_conformance.session.options import Options
from fsdp_conformance.spec.features import PROFILES

_USER_MODEL_CLASS = "TestYourModel"


class Selection:
    def __init__(self, options: Options, known_suites: Collection[str]) -> None:
        self.suites = _checked(
            "--fsdp-suite", [name.replace("-", "_") for name in options.suites], known_suites
        )
        self.profiles = _checked(
            "--fsdp-profile", [name.replace("_", "-") for name in options.profiles], PROFILES
        )
        self.spec, self.strength = options.settings.spec, options.settings.strength
        self.only_user_model = options.settings.model is not None and not (self.suites or self.profiles)

    def wants(self, case: Case | None) -> bool:
        """`None` stands for a test that is no case at all."""
        if case is not None and (case.missing_api or not case.in_spec(self.spec)):
            return False
        if self.strength == 1 and case is not None and _is_only_for_pairs(case):
            return False
        if self.only_user_model:
            return case is not None and case.address.class_name == _USER_MODEL_CLASS
        if not (self.suites or self.profiles):
            return case is None or case.lacks is None
        if case is None or (self.suites and case.suite not in self.suites):
            return False
        return not self.profiles or any(clause.profile in self.profiles for clause in case.clauses)

    def describe(self, config: pytest.Config) -> list[str]:
        parts = [f"--fsdp-suite {name}" for name in self.suites] + [
            f"--fsdp-profile {p}" for p in self.profiles
        ]
        parts += ["--fsdp-strength 1"] if self.strength == 1 else []
        parts += ["--fsdp-model"] if self.only_user_model else []
        parts += [
            f"{flag} {value}"
            for flag, value in (("-k", config.option.keyword), ("-m", config.option.markexpr))
            if value
        ]
        parts += [f"--deselect {prefix}" for prefix in config.getoption("deselect") or ()]
        parts += config.option.file_or_dir
        return parts or ["some cases were not collected"]


def _is_only_for_pairs(case: Case) -> bool:
    return case.program in stored_programs() and case.program not in one_of_each()


def _checked(option: str, names: list[str], known: Collection[str]) -> list[str]:
    for name in names:
        if name not in known:
            raise SetupError(f"{option}: there is no {name!r}. {nearest(name, known)}")
    return names
