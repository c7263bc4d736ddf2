"""Sets an earlier run's reports aside before anything can go wrong, even the reading of the options."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsdp_conformance.imports.locations import PACKAGE, SUITES
from fsdp_conformance.report.folder import DEFAULT_FOLDER, put_back, set_aside

#: With one of these, pytest runs nothing.
_ONLY_LOOKING = frozenset(
    {"-h", "--help", "-V", "--version", "--co", "--collect-only", "--collectonly", "--markers", "--fixtures"}
    | {"--fixtures-per-test", "--funcargs", "--setup-only", "--setup-plan", "--cache-show"}
)


class EarlierReport:
    """A pytest plugin. The folder is a guess until the ini file has been read, and a guess is undone."""

    def __init__(self) -> None:
        self._moved: Path | None = None
        self._claimed: Path | None = None

    def claim(self, arguments: Sequence[str], otherwise: Path = DEFAULT_FOLDER) -> None:
        """The run will write to the folder that `arguments` name, or else to `otherwise`."""
        if _ONLY_LOOKING.intersection(arguments):
            self.release()
        elif (folder := (_named_folder(arguments) or otherwise).absolute()) != self._claimed:
            self.release()
            self._claimed = folder
            with suppress(OSError):  # the run says so when it prepares the folder
                self._moved = folder if set_aside(folder) else None

    def release(self) -> None:
        if self._moved is not None:
            put_back(self._moved)
        self._moved = self._claimed = None

    def pytest_sessionfinish(self, session: Any) -> None:
        """A run that succeeded and wrote no report was not about the suites after all."""
        if session.exitstatus == 0:
            self.release()


def claim_for(config: Any, arguments: Sequence[str]) -> None:
    """`config` is pytest's, before it has checked the options."""
    from_ini = str(config.getini("fsdp_report") or "").strip().strip("\"'")
    plugins = config.pluginmanager
    earlier = next((each for each in plugins.get_plugins() if isinstance(each, EarlierReport)), None)
    if earlier is None:
        if not _may_write_reports(config, arguments):
            return
        plugins.register(earlier := EarlierReport())
    base = config.inipath.parent if from_ini and config.inipath else config.invocation_params.dir
    earlier.claim(arguments, base / (Path(from_ini).expanduser() if from_ini else DEFAULT_FOLDER))


def _may_write_reports(config: Any, arguments: Sequence[str]) -> bool:
    known, here = config.known_args_namespace, config.invocation_params.dir
    if any(word.startswith(("--fsdp", "fsdp_conformance.suites")) for word in arguments):
        return True
    named = [(here / word.partition("::")[0]).resolve() for word in known.file_or_dir]
    # The value of an unknown option looks like a path, and a missing path ends the run.
    paths = [path for path in named if path.exists()] or [here.resolve()]
    reaches_suites = any(SUITES.is_relative_to(path) or path.is_relative_to(SUITES) for path in paths)
    keys = ("impl", "suite", "profile", "model", "report")
    asks = any(config.getini(f"fsdp_{key}") for key in keys) and paths == [here.resolve()]
    return asks or (reaches_suites and SUITES.parent != PACKAGE)


def _named_folder(arguments: Sequence[str]) -> Path | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--fsdp-report", nargs="?")
    named = (parser.parse_known_args(arguments)[0].fsdp_report or "").strip().strip("\"'")
    return Path(named).expanduser() if named else None
