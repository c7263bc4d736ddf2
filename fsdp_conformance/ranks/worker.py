"""A worker process: joins its team, then runs one case after another."""

import faulthandler
import os
import signal
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from queue import SimpleQueue

import torch.distributed as dist

from fsdp_conformance.adapters.loading import load_adapter
from fsdp_conformance.devices.builtin import hooks_for
from fsdp_conformance.devices.host_staging import stage_through_host
from fsdp_conformance.observe.collectives import TRACE, Trace
from fsdp_conformance.ranks import simulated_groups
from fsdp_conformance.ranks.blame import setup_failure
from fsdp_conformance.ranks.cluster.link import listen
from fsdp_conformance.ranks.context import Rank
from fsdp_conformance.ranks.execution import run_case
from fsdp_conformance.ranks.messages import Job, Joined, Mode, Rendezvous, Seat
from fsdp_conformance.ranks.preparation import prepare_process
from fsdp_conformance.ranks.processes import die_with_parent, stop_preempting
from fsdp_conformance.ranks.reporter import Reporter


def serve(connection: Connection) -> None:
    die_with_parent(signal.SIGKILL)
    stop_preempting()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    seat: Seat = connection.recv()
    worker = Worker(connection, seat)
    with suppress(EOFError):
        worker.loop()
    os._exit(0)


class Worker:
    def __init__(self, connection: Connection, seat: Seat) -> None:
        self.connection = connection
        self.seat = seat
        self.reporter = Reporter(connection)
        # Long, so that the runner's own deadline always comes first and can say more.
        self.timeout = timedelta(seconds=20 * seat.settings.timeout + 600)
        spawned = "fsdp_conformance.ranks.forkserver" not in sys.modules
        self.adapter = load_adapter(seat.settings.adapter)
        self.hooks = hooks_for(seat.device, self.adapter.device_hooks)
        if spawned:
            prepare_process(self.adapter, self.hooks)

    def loop(self) -> None:
        if self.seat.mode is Mode.THREAD:
            self._serve_threads()
        try:
            rank = self._join()
        except Exception as error:
            self.reporter.give_up(setup_failure(self.seat.rank, error))
            while True:
                self.connection.recv()
        self.reporter.send(Joined())
        while True:
            run_case(rank, self.connection.recv(), self.reporter)

    def _rank(self, index: int, store: dist.Store | None, trace: Trace) -> Rank:
        device = self.hooks.activate(self.seat.device_index)
        return Rank(self.seat, index, device, self.hooks, self.adapter, store, trace)

    def _join(self) -> Rank:
        seat = self.seat
        os.environ.update(
            RANK=str(seat.rank), WORLD_SIZE=str(seat.world_size), LOCAL_RANK=str(seat.local_rank)
        )
        if seat.mode is Mode.FAKE:
            simulated_groups.join_fake_group(seat.rank, seat.world_size, seat.device)
            return self._rank(seat.rank, None, TRACE)
        store = self._connect_store()
        rank = self._rank(seat.rank, store, TRACE)
        if seat.mode is Mode.PROCESS:
            if seat.backend == "gloo" and self.hooks.gloo_needs_host_copies:
                stage_through_host(seat.device)
            group_store = dist.PrefixStore("default", store)
            dist.init_process_group(
                seat.backend,
                store=group_store,
                rank=seat.rank,
                world_size=seat.world_size,
                timeout=self.timeout,
            )
            # A rank can leave the set-up while a peer is still connecting, and must not end by then.
            store.set(f"joined/{seat.rank}", "")
            store.wait([f"joined/{peer}" for peer in range(seat.world_size)])
        return rank

    def _connect_store(self) -> dist.Store:
        seat = self.seat
        if seat.rank == 0:
            # Our own socket: left to itself, the store listens on every interface.
            listener = listen(seat.host)
            port = listener.getsockname()[1]
            store = dist.TCPStore(
                seat.host,
                port,
                is_master=True,
                timeout=self.timeout,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
            self.reporter.send(Rendezvous(port))
        port = self.connection.recv().port
        if seat.rank != 0:
            store = dist.TCPStore(seat.host, port, timeout=self.timeout)
        # The last variable makes an `env://` rendezvous use this store rather than open another.
        os.environ.update(MASTER_ADDR=seat.host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
        return store

    def _serve_threads(self) -> None:
        simulated_groups.allow_threaded_groups(self.seat.device)
        store = dist.HashStore()
        store.set_timeout(self.timeout)
        queues: list[SimpleQueue[Job]] = [SimpleQueue() for _ in range(self.seat.world_size)]
        for index, queue in enumerate(queues):
            threading.Thread(target=self._serve_thread, args=(index, store, queue), daemon=True).start()
        self.reporter.send(Joined())
        while True:
            job = self.connection.recv()
            for queue in queues:
                queue.put(job)

    def _serve_thread(self, index: int, store: dist.Store, jobs: SimpleQueue[Job]) -> None:
        try:
            rank = self._rank(index, store, Trace())
            simulated_groups.join_threaded_group(index, self.seat.world_size, store, self.timeout)
        except Exception as error:
            self.reporter.give_up(setup_failure(index, error))
            return
        while True:
            run_case(rank, jobs.get(), self.reporter)
