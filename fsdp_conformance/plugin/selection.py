"""Applies `--fsdp-suite`, `--fsdp-profile` and `--fsdp-model`, and says how a run was narrowed."""

import re
from collections.abc import Collection

import pytest

from fsdp_conformance.authoring.description import Case
from fsdp_conformance.plugin.options import Options
from fsdp_conformance.programs.own_model import given_program
from fsdp_conformance.spec.errors import SetupError, nearest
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
        self.has_model, self.choices = options.settings.model is not None, options.settings.given_choices
        self.shard, self.only_changed = options.shard, options.only_changed
        given_program(self.choices, self.has_model)

    def wants(self, case: Case | None) -> bool:
        """`None` stands for a test that is no case at all."""
        if case is not None and (case.missing_api or not case.in_spec(self.spec)):
            return False
        if self.has_model and case is not None and self._is_always_for_model(case):
            return True
        if not (self.suites or self.profiles):
            return not self.has_model and (case is None or case.lacks is None)
        if case is None or (self.suites and case.suite not in self.suites):
            return False
        return not self.profiles or any(clause.profile in self.profiles for clause in case.clauses)

    def is_own(self, case: Case) -> bool:
        """Whether it is the user's case, or runs the user's model."""
        runs_model = case.program is not None or case.address.class_name == _USER_MODEL_CLASS
        return not case.is_bundled or (self.has_model and runs_model)

    def _is_always_for_model(self, case: Case) -> bool:
        is_as_given = case.program is not None and not case.program.choices and bool(self.choices)
        return is_as_given or case.address.class_name == _USER_MODEL_CLASS

    def describe(self, config: pytest.Config) -> list[str]:
        parts = [f"--fsdp-suite {name}" for name in self.suites] + [
            f"--fsdp-profile {p}" for p in self.profiles
        ]
        parts += ["--fsdp-model"] if self.has_model and not parts else []
        parts += ["--fsdp-strength 1"] if self.strength == 1 else []
        parts += ["--fsdp-shard {}/{}".format(*self.shard)] if self.shard else []
        parts += ["--fsdp-changed"] if self.only_changed else []
        parts += [
            f"{flag} {value}"
            for flag, value in (("-k", config.option.keyword), ("-m", config.option.markexpr))
            if value
        ]
        parts += [f"--deselect {prefix}" for prefix in config.getoption("deselect") or ()]
        parts += config.option.file_or_dir
        return parts or ["some cases were not collected"]


def is_named(case: Case, config: pytest.Config) -> bool:
    """Whether the command line asks for it by name, which runs it at any strength."""
    method = case.address.method
    words = set(re.findall(r"\w+", config.option.keyword.lower())) - {"and", "or", "not"}
    return any(word in method for word in words) or any(arg.endswith(f"::{method}") for arg in config.args)


def _checked(option: str, names: list[str], known: Collection[str]) -> list[str]:
    for name in names:
        if name not in known:
            raise SetupError(f"{option}: there is no {name!r}. {nearest(name, known)}")
    return names
