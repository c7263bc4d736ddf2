"""Starts a run of its own in a folder, and reads what it left behind."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PYTEST = ("-m", "pytest", "-p", "no:cacheprovider")
PATIENCE_SECONDS = 300
_MARK = "INNER_RUN_FOLDER"
_PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Outcome:
    status: int
    output: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "out" / "report.json").read_text())

    @property
    def cases(self):
        """By "Class::method"."""
        return {case["id"].partition("::")[2]: case for case in self.report["cases"]}

    @property
    def verdicts(self):
        return {name: case["verdict"] for name, case in self.cases.items()}


class InnerRun:
    """Python with these arguments, in `folder`, with `folder`/tmp for its temporary files."""

    def __init__(self, folder, *arguments, files=(), prefix=(), **environment):
        self.folder = folder
        # The run's orphans stay our descendants, so `processes` need not look at anyone else's.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # A shell starts a background job with Ctrl-C ignored, and the run would inherit that.
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy(file, folder)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        own = {
            _MARK: str(folder),
            "TMPDIR": str(folder / "tmp"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),  # a cache, which is meant to stay
            "COLUMNS": "200",
        }
        with (folder / "output.txt").open("w") as output:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                cwd=folder,
                env=inherited | own | environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()

    def finish(self):
        try:
            return Outcome(self.process.wait(PATIENCE_SECONDS), self.output, self.folder)
        finally:
            if self.process.poll() is None:
                self.kill()

    def processes(self):
        """Everything that the run started and that still lives, orphans too."""
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                # On a copy of the folder, `check` points the variable at that copy.
                if process.environ().get(_MARK, "").endswith(str(self.folder)):
                    found.append(process)
        return found

    def kill(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def await_file(self, name):
        wait_until(lambda: (self.folder / name).exists() or self.process.poll() is not None)
        assert (self.folder / name).exists(), self.output


def run_pytest(folder, *arguments, **options):
    return InnerRun(folder, *PYTEST, *arguments, **options).finish()


def without_compiler(folder):
    """Variables under which `sim` is neither built nor buildable."""
    return {"CXX": "no-such-compiler", "FSDP_CONFORMANCE_CACHE": str(folder / "empty-cache")}


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
