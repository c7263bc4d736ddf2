"""Records which statements the ranks run, with coverage.py: for `reach`, and for `pytest --cov`."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsdp_conformance.observe.records import CoverageRequest

#: Set by `reach`. It holds the folder for the data, and the pattern of the files, as JSON.
VARIABLE = "FSDP_CONFORMANCE_REACH"
_HARMLESS = ["no-data-collected", "already-imported", "module-not-imported", "module-not-measured"]


def _start(request: CoverageRequest) -> Any:
    import coverage

    measuring = coverage.Coverage(
        request.data_file, data_suffix=True, config_file=request.config_file or False, **request.options
    )
    measuring.set_option("run:disable_warnings", _HARMLESS)
    measuring.start()
    return measuring


@contextmanager
def recording_imports(request: CoverageRequest | None) -> Iterator[None]:
    """For the fork server: ranks inherit its modules, and never run their top-level statements."""
    measuring = None if request is None else _start(request)
    try:
        yield
    finally:
        if measuring is not None:
            measuring.stop()
            measuring.save()


class StatementRecorder:
    """One for each worker process, made before any rank's thread: coverage.py follows only later ones."""

    def __init__(self, request: CoverageRequest | None) -> None:
        self._reach = json.loads(os.environ.get(VARIABLE, "null"))
        if self._reach is not None:
            data_file = Path(self._reach["folder"], "statements")
            request = CoverageRequest(str(data_file), {"include": self._reach["files"]})
        self._coverage = None if request is None else _start(request)
        self._lock = threading.Lock()

    @property
    def is_on(self) -> bool:
        return self._coverage is not None

    def begin(self, case_id: str) -> None:
        if self._coverage is not None and self._reach is not None:
            with self._lock:
                self._coverage.switch_context(case_id)

    def save(self) -> None:
        """Also called while a case takes long, since a rank that hangs is killed without warning."""
        if self._coverage is not None:
            with self._lock:
                self._coverage.save()
