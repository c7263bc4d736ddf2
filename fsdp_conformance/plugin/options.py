"""The `--fsdp-*` options, each of which is also an ini key such as `fsdp_impl`."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from fsdp_conformance.plugin.debugging import running_coverage
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.versions import NEWEST
from fsdp_conformance.trial.settings import DEFAULT_ADAPTER, DEFAULT_TIMEOUT, Settings

#: name -> (metavar, help)
_VALUES = {
    "impl": ("NAME", f"the implementation: a name, module:attr or path.py (default: {DEFAULT_ADAPTER})"),
    "device": ("TYPE", "auto (default), cpu, sim, cuda, or a vendor's device type"),
    "backend": ("NAME", "the process-group backend (default: the device's own)"),
    "shared_backend": ("NAME", "the backend for ranks that share a device (default: gloo)"),
    "report": ("DIR", "where reports go (default: reports/latest)"),
    "expect": ("FILE", "a TOML file of expected verdicts"),
    "timeout": ("SECONDS", f"the time limit for one case (default: {DEFAULT_TIMEOUT:g})"),
    "spec": ("N", f"only the cases that version N of the spec had (default: {NEWEST}, the newest)"),
    "strength": (
        "N",
        "generated programs cover each choice (1), pairs (2, the default) or triples (3)",
    ),
    "jobs": ("N", "how many cases run at once (default: as cores, devices and memory allow)"),
    "seed": ("N", "the seed for models and data (default: 0)"),
    "model": ("MODULE:FACTORY", "check parity, memory and checkpoints on your own model"),
    "with": ("CHOICES", 'what every generated program does, as in "precision=bfloat16 offload=on mesh=four"'),
    "shard": ("I/N", "only the I-th of N parts of about equal time; `gate` takes the N reports together"),
    "scratch": ("DIR", "where temporary files go; several nodes need a folder that they share"),
}
_LISTS = {
    "suite": "run exactly this suite; repeat it, or separate names with commas",
    "profile": "run exactly this profile's cases; repeat it, or separate names with commas",
}
_MOST_JOBS = 64
#: name -> (its type, whether a value is allowed, what to give instead)
_NUMBERS: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "timeout": (float, lambda n: 0 < n < math.inf, "a positive number of seconds"),
    "seed": (int, lambda n: True, "a whole number"),
    "strength": (int, lambda n: 1 <= n <= 3, "1 for single choices, 2 for pairs, or 3 for triples"),
    "spec": (int, lambda n: 1 <= n <= NEWEST, f"a version from 1 to {NEWEST}, or upgrade fsdp-conformance"),
    "jobs": (int, lambda n: 1 <= n <= _MOST_JOBS, f"a whole number from 1 to {_MOST_JOBS}, or auto"),
}
_SWITCHES = {
    "isolate": "fork new ranks for every case",
    "changed": "only the cases that failed in the report folder's run, or ran code that has changed since",
}
_MOST_SHARDS = 1000


def _flag(name: str) -> str:
    return f"--fsdp-{name.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("fsdp-conformance", "FSDP conformance")
    for name, (metavar, text) in _VALUES.items():
        group.addoption(_flag(name), metavar=metavar, help=text)
        parser.addini(f"fsdp_{name}", text, default=None)
    for name, text in _LISTS.items():
        group.addoption(f"--fsdp-{name}", metavar="NAME", action="append", help=text)
        parser.addini(f"fsdp_{name}", text, type="args")
    for name, text in _SWITCHES.items():
        group.addoption(f"--fsdp-{name}", action="store_true", help=text)
        parser.addini(f"fsdp_{name}", text, type="bool", default=False)
    group.addoption(
        "--fsdp-installed", action="store_true", help="with no paths, run only the installed suites"
    )


def with_values_attached(arguments: Sequence[str]) -> list[str]:
    """pytest looks for its settings before it knows these options, and near any word that is a path."""
    with_value = {_flag(name) for name in (*_VALUES, *_LISTS)}
    words: list[str] = []
    for word in arguments:
        if words and words[-1] in with_value and not word.startswith("-"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


@contextmanager
def as_usage_error() -> Iterator[None]:
    """pytest shows a `UsageError` as one message, without a traceback, and exits with status 4."""
    try:
        yield
    except SetupError as error:
        raise pytest.UsageError(str(error)) from None


def given_on_command_line(config: pytest.Config) -> bool:
    return any(config.getoption(f"fsdp_{name}") for name in (*_VALUES, *_LISTS, *_SWITCHES, "installed"))


def asks_for_suites(config: pytest.Config) -> bool:
    """Whether the options only make sense with the suites, as opposed to someone's own `FSDPTest`s."""
    names = ("impl", "suite", "profile", "model")
    return config.getoption("fsdp_installed") or any(
        config.getoption(f"fsdp_{name}") or config.getini(f"fsdp_{name}") for name in names
    )


def promises_cases(config: pytest.Config) -> bool:
    """Whether it is clear before collection that the run is about cases."""
    has_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    return given_on_command_line(config) or (asks_for_suites(config) and not has_paths)


@dataclass(frozen=True)
class Options:
    settings: Settings
    report: Path | None
    expect: Path | None
    suites: tuple[str, ...]
    profiles: tuple[str, ...]
    #: Whether `--fsdp-jobs` was given.
    jobs_chosen: bool = False
    #: This run's part, from 1, and the number of parts.
    shard: tuple[int, int] | None = None
    only_changed: bool = False

    @classmethod
    def read(cls, config: pytest.Config) -> "Options":
        backend, shared_backend = _value(config, "backend"), _value(config, "shared_backend")
        scratch = _path(config, "scratch")
        worker = getattr(config, "workerinput", None)
        debugs = bool(config.getoption("usepdb", False))
        settings = Settings(
            coverage=running_coverage(),
            post_mortem=debugs,
            shrinks=not debugs,
            adapter=_target(config, "impl") or DEFAULT_ADAPTER,
            device=(_value(config, "device") or "auto").lower(),
            backend=backend.lower() if backend else None,
            shared_backend=shared_backend.lower() if shared_backend else None,
            timeout=_number(config, "timeout", DEFAULT_TIMEOUT),
            seed=_number(config, "seed", 0),
            # Accepting an expectation rewrites the test file, which warm workers have already read.
            isolate=_is_on(config, "isolate") or bool(os.getenv("EXPECTTEST_ACCEPT")),
            model=_target(config, "model"),
            strength=_number(config, "strength", 2),
            given_choices=_value(config, "with") or "",
            spec=_number(config, "spec", NEWEST),
            # pytest-xdist hands a worker one case at a time.
            jobs=1 if worker or debugs else _jobs(config),
            scratch=None if scratch is None else str(scratch),
            device_share=(int(worker["workerid"][2:]) % worker["workercount"], worker["workercount"])
            if worker
            else (0, 1),
        )
        return cls(
            settings,
            _path(config, "report"),
            _path(config, "expect"),
            _names(config, "suite"),
            _names(config, "profile"),
            _value(config, "jobs") is not None,
            _shard(config),
            _is_on(config, "changed"),
        )


def _value(config: pytest.Config, name: str) -> str | None:
    value = config.getoption(f"fsdp_{name}") or config.getini(f"fsdp_{name}")
    return None if value is None else str(value).strip().strip("\"'") or None


def _is_on(config: pytest.Config, name: str) -> bool:
    return bool(config.getoption(f"fsdp_{name}") or config.getini(f"fsdp_{name}"))


def _shard(config: pytest.Config) -> tuple[int, int] | None:
    if (text := _value(config, "shard")) is None:
        return None
    with suppress(ValueError):
        part, count = map(int, text.split("/"))
        if 1 <= part <= count <= _MOST_SHARDS:
            return part, count
    raise SetupError(f"--fsdp-shard is {text!r}. Give I/N, as in 2/4, with 1 <= I <= N <= {_MOST_SHARDS}.")


def _base(config: pytest.Config, name: str) -> Path:
    """A path in the ini file is relative to that file."""
    from_ini = not config.getoption(f"fsdp_{name}") and config.inipath is not None
    return config.inipath.parent if from_ini and config.inipath else config.invocation_params.dir


def _path(config: pytest.Config, name: str) -> Path | None:
    value = _value(config, name)
    return None if value is None else _base(config, name) / Path(value).expanduser()


def _target(config: pytest.Config, name: str) -> str | None:
    value, base = _value(config, name), _base(config, name)
    is_file = value is not None and value.partition(":")[0].lower().endswith(".py")
    return str(base / value) if value and is_file and base != config.invocation_params.dir else value


def _names(config: pytest.Config, name: str) -> tuple[str, ...]:
    given = config.getoption(f"fsdp_{name}") or config.getini(f"fsdp_{name}")
    return tuple(part.strip().lower() for value in given for part in value.split(",") if part.strip())


def _number(config: pytest.Config, name: str, default: Any) -> Any:
    text, (kind, allows, wanted) = _value(config, name), _NUMBERS[name]
    if text is None:
        return default
    with suppress(ValueError):
        if allows(number := kind(text)):
            return number
    raise SetupError(f"--fsdp-{name} is {text!r}. Give {wanted}.")


def _jobs(config: pytest.Config) -> int:
    if (_value(config, "jobs") or "auto").lower() != "auto":
        return _number(config, "jobs", None)
    from fsdp_conformance.ranks.capacity import default_jobs

    return default_jobs()
