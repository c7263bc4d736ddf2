"""One per node: imports everything once, forks workers on request, and relays what they say.

It starts no thread and opens no device, so a fork of it is as good as a new interpreter.
"""

import faulthandler
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from fsdp_conformance.judging.attempt import RankStatus
from fsdp_conformance.observe.records import CoverageRequest
from fsdp_conformance.observe.statements import recording_imports
from fsdp_conformance.ranks import messages
from fsdp_conformance.ranks.processes import WorkerProcess, imports_frozen
from fsdp_conformance.ranks.supervisor import Supervisor
from fsdp_conformance.sandbox.kernel import die_with_parent
from fsdp_conformance.spec.errors import SetupError

_WORKER_MODULE = "fsdp_conformance.ranks.worker.main"


def serve(runner: Connection) -> None:
    # An import can hang where no handler runs, and until it is done there is nothing to clean up.
    die_with_parent(signal.SIGKILL)
    faulthandler.register(signal.SIGUSR1)
    with imports_frozen(), suppress(Exception):  # before the first order; an error comes again with that
        import torch  # noqa: F401
    server = ForkServer(runner)
    try:
        server.loop()
    except (EOFError, ConnectionError):
        server.shut_down(0)
    except BaseException:
        traceback.print_exc()
        server.shut_down(1)


class ForkServer:
    def __init__(self, runner: Connection) -> None:
        self.runner = runner
        self.supervisor = Supervisor([runner])
        self.workers = self.supervisor.workers
        self.scratch = ""
        self.coverage: CoverageRequest | None = None
        #: A `preparation.Preparation`, which cannot be imported without torch.
        self.prepared: Any = None

    def loop(self) -> None:
        while True:
            for number, message in self.supervisor.listen(0.25):
                is_last = isinstance(message, messages.Exited) or (
                    isinstance(message, RankStatus) and message.finished
                )
                output = self.workers[number].output.take() if is_last else ""
                self.runner.send(messages.FromWorker(number, message, output))
            if self.runner.poll():
                self._obey(self.runner.recv())

    def shut_down(self, status: int) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            self.supervisor.kill_all()
            if self.scratch:
                shutil.rmtree(self.scratch, ignore_errors=True)
        finally:
            os._exit(status)  # past the implementation's exit handlers, which may hang

    def _obey(self, order: object) -> None:
        if isinstance(order, messages.Prepare):
            self._prepare(order)
        elif isinstance(order, messages.Preload):
            with imports_frozen(), recording_imports(self.coverage):
                self.prepared.preload(order)
        elif isinstance(order, messages.Start):
            self._start(order)
        elif isinstance(order, messages.ToWorker) and order.worker in self.workers:
            with suppress(ConnectionError):  # its death is reported in due course
                self.workers[order.worker].connection.send(order.message)
        elif isinstance(order, messages.Kill) and order.worker in self.workers:
            if order.dump_stacks:
                self.workers[order.worker].signal(signal.SIGUSR1)
                self.workers[order.worker].signal(signal.SIGCONT)  # in case it was stopped
                time.sleep(0.2)
            self.workers[order.worker].kill()

    def _prepare(self, order: messages.Prepare) -> None:
        sys.path[:] = dict.fromkeys([*order.import_path, *sys.path])
        self.coverage = order.settings.coverage
        try:
            with imports_frozen(), recording_imports(self.coverage):
                from fsdp_conformance.ranks.worker.preparation import Preparation

                self.prepared = Preparation(order.settings, self.runner.send)
            self._make_scratch(order.settings.scratch)
        except SetupError as error:
            self.runner.send(messages.SetupFailed(str(error)))
        else:
            self.runner.send(replace(self.prepared.machine, scratch=self.scratch))

    def _make_scratch(self, parent: str | None) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self.shut_down(0))
        die_with_parent(signal.SIGTERM)
        try:
            self.scratch = self.scratch or tempfile.mkdtemp(prefix="fsdp-conformance-", dir=parent)
        except OSError as error:
            raise SetupError(f"Cannot make a temporary folder: {error}. Set --fsdp-scratch.") from None
        # A killed rank cannot remove its own temporary files.
        os.environ["TMPDIR"] = tempfile.tempdir = self.scratch

    def _start(self, order: messages.Start) -> None:
        if self.prepared.machine.is_exclusive:
            for other in self.workers.values():
                other.await_end_if_killed()  # until then it holds its device
        if not order.config.environment and self.prepared.can_fork:
            from fsdp_conformance.ranks.worker.main import serve as serve_worker

            self.supervisor.fork(order.worker, serve_worker)
        else:
            environment = dict(os.environ) | order.config.environment
            self.workers[order.worker] = WorkerProcess.spawn(_WORKER_MODULE, environment)
        with suppress(ConnectionError):
            self.workers[order.worker].connection.send(order.config)
