"""Records which statements of some files each case runs, with coverage.py. Off unless `reach` asks."""

import json
import os
import threading
from pathlib import Path
from typing import Any

#: Holds the folder for the data, and the pattern of the files, as JSON.
VARIABLE = "FSDP_CONFORMANCE_REACH"


class StatementRecorder:
    """One for each worker process. It starts with the first case, and records nothing unasked."""

    def __init__(self) -> None:
        self._request = json.loads(os.environ.get(VARIABLE, "null"))
        self._coverage: Any = None
        self._lock = threading.Lock()

    @property
    def is_on(self) -> bool:
        return self._request is not None

    def start(self) -> None:
        """Before any rank's thread starts: coverage.py follows only later ones."""
        if self.is_on:
            import coverage

            file = Path(self._request["folder"], "statements")
            self._coverage = coverage.Coverage(
                file, data_suffix=True, config_file=False, include=self._request["files"]
            )
            self._coverage.set_option("run:disable_warnings", ["no-data-collected", "already-imported"])
            self._coverage.start()

    def begin(self, case_id: str) -> None:
        if self.is_on:
            with self._lock:
                self._coverage.switch_context(case_id)

    def save(self) -> None:
        """Also called while a case takes long, since a rank that hangs is killed without warning."""
        if self.is_on:
            with self._lock:
                self._coverage.save()
