"""A worker process: joins its team, then runs one case after another."""

import faulthandler
import gc
import os
import signal
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from queue import SimpleQueue

import torch
import torch.distributed as dist

from fsdp_conformance.adapters.loading import load_adapter
from fsdp_conformance.devices.builtin import hooks_for
from fsdp_conformance.devices.host_staging import present_as_the_devices_backend, stage_through_host
from fsdp_conformance.imports.footprint import mark_imports
from fsdp_conformance.judging.blame import setup_failure
from fsdp_conformance.observe.collectives import TRACE, Trace
from fsdp_conformance.observe.statements import StatementRecorder
from fsdp_conformance.ranks.cluster.link import listen
from fsdp_conformance.ranks.messages import DebuggerCommand, Joined, StorePort
from fsdp_conformance.ranks.processes import imports_frozen, renew_thread_pool, stop_preempting
from fsdp_conformance.ranks.worker import simulated_groups
from fsdp_conformance.ranks.worker.changed_code import change_code
from fsdp_conformance.ranks.worker.debugger import Debugger
from fsdp_conformance.ranks.worker.execution import run_case
from fsdp_conformance.ranks.worker.preparation import prepare_process
from fsdp_conformance.ranks.worker.reporter import Reporter
from fsdp_conformance.sandbox.kernel import die_with_parent
from fsdp_conformance.trial.job import CaseJob, Mode, WorkerConfig
from fsdp_conformance.trial.rank import Rank


def serve(connection: Connection) -> None:
    die_with_parent(signal.SIGKILL)
    stop_preempting()
    renew_thread_pool()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    config: WorkerConfig = connection.recv()
    with imports_frozen():
        worker = Worker(connection, config)
    with suppress(EOFError):
        worker.loop()
    os._exit(0)


class Worker:
    def __init__(self, connection: Connection, config: WorkerConfig) -> None:
        self.connection = connection
        self.config = config
        self.reporter = Reporter(connection, StatementRecorder(config.settings.coverage))
        #: For threaded ranks, whose connection the main thread reads.
        self._commands: SimpleQueue[DebuggerCommand] = SimpleQueue()
        receive = self._commands.get if config.mode is Mode.THREAD else connection.recv
        self.debugger = Debugger(self.reporter.send, receive, self.reporter.current_rank)
        self.debugger.install()
        # Long, so that the runner's own deadline always comes first and can say more.
        self.timeout = timedelta(seconds=20 * config.settings.timeout + 600)
        spawned = "fsdp_conformance.ranks.forkserver" not in sys.modules
        mark_imports()
        self.adapter = load_adapter(config.settings.adapter)
        self.hooks = hooks_for(config.device, self.adapter.device_hooks)
        if spawned:
            prepare_process(self.adapter, self.hooks)
            change_code(dict(config.settings.changed_files))

    def loop(self) -> None:
        if self.config.mode is Mode.THREAD:
            self._serve_threads()
        try:
            rank = self._join()
        except Exception as error:
            self.reporter.give_up(setup_failure(self.config.rank, error))
            while True:
                self.connection.recv()
        self.reporter.send(Joined())
        while True:
            run_case(rank, self.connection.recv(), self.reporter, self.debugger)
            # What outlives a case is mostly PyTorch's caches, which each later collection would walk again.
            gc.collect()
            gc.freeze()

    def _rank(self, index: int, store: dist.Store | None, trace: Trace) -> Rank:
        device = self.hooks.activate(self.config.device_index)
        return Rank(self.config, index, device, self.hooks, self.adapter, store, trace)

    def _join(self) -> Rank:
        config = self.config
        os.environ.update(
            RANK=str(config.rank), WORLD_SIZE=str(config.world_size), LOCAL_RANK=str(config.local_rank)
        )
        if config.mode is Mode.FAKE:
            simulated_groups.join_fake_group(config.rank, config.world_size, config.device)
            return self._rank(config.rank, None, TRACE)
        store = self._connect_store()
        if config.shares_device:
            self.hooks.share_device(config.rank)
        rank = self._rank(config.rank, store, TRACE)
        if config.mode is Mode.PROCESS:
            if rank.stages_through_host:
                stage_through_host(config.device)
                if config.shares_device and not self.adapter.default_group_needs_cpu_backend:
                    present_as_the_devices_backend(config.device)
            group_store = dist.PrefixStore("default", store)
            dist.init_process_group(
                config.backend_with_cpu if self.adapter.default_group_needs_cpu_backend else config.backend,
                store=group_store,
                rank=config.rank,
                world_size=config.world_size,
                timeout=self.timeout,
            )
            if config.device != "cpu":  # NCCL connects only now, and a failure to do so is no case's fault.
                dist.all_reduce(torch.zeros(1, device=rank.device))
                self.hooks.synchronize()
            # A rank can leave the set-up while a peer is still connecting, and must not end by then.
            store.set(f"joined/{config.rank}", "")
            store.wait([f"joined/{peer}" for peer in range(config.world_size)])
        return rank

    def _connect_store(self) -> dist.Store:
        config = self.config
        if config.rank == 0:
            # Our own socket: left to itself, the store listens on every interface.
            listener = listen(config.host)
            port = listener.getsockname()[1]
            store = dist.TCPStore(
                config.host,
                port,
                is_master=True,
                timeout=self.timeout,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
            self.reporter.send(StorePort(port))
        port = self.connection.recv().port
        if config.rank != 0:
            store = dist.TCPStore(config.host, port, timeout=self.timeout)
        # The last variable makes an `env://` rendezvous use this store rather than open another.
        os.environ.update(MASTER_ADDR=config.host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
        return store

    def _serve_threads(self) -> None:
        simulated_groups.allow_threaded_groups(self.config.device)
        store = dist.HashStore()
        store.set_timeout(self.timeout)
        queues: list[SimpleQueue[CaseJob]] = [SimpleQueue() for _ in range(self.config.world_size)]
        for index, queue in enumerate(queues):
            threading.Thread(target=self._serve_thread, args=(index, store, queue), daemon=True).start()
        self.reporter.send(Joined())
        while True:
            order = self.connection.recv()
            for recipient in [self._commands] if isinstance(order, DebuggerCommand) else queues:
                recipient.put(order)

    def _serve_thread(self, index: int, store: dist.Store, jobs: SimpleQueue[CaseJob]) -> None:
        try:
            rank = self._rank(index, store, Trace())
            simulated_groups.join_threaded_group(index, self.config.world_size, store, self.timeout)
        except Exception as error:
            self.reporter.give_up(setup_failure(index, error))
            return
        while True:
            run_case(rank, jobs.get(), self.reporter, self.debugger)
