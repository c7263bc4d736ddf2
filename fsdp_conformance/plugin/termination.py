"""Makes SIGTERM, which is how CI and cluster managers cancel a job, end the run as Ctrl-C does."""

import signal
import threading

import pytest


class Termination:
    def __init__(self, config: pytest.Config) -> None:
        self._ending = False
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._interrupt)
            config.add_cleanup(self._uninstall)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._ending = True

    def _interrupt(self, *_: object) -> None:
        if not self._ending:  # or it would cut the writing of the reports short
            self._ending = True
            raise KeyboardInterrupt("terminated by SIGTERM")

    def _uninstall(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
