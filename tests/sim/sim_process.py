"""Runs a test's body in a process that has the device. Installing is permanent, so pytest's never does."""

import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest

from fsdp_conformance import sim

TIMEOUT_SECONDS = 120


def on_sim(test=None, *, ranks=None, backend=sim.BACKEND, redirected=False):
    """Run the test in a fresh process, or in `ranks` of them that share a process group."""
    if test is None:
        return functools.partial(on_sim, ranks=ranks, backend=backend, redirected=redirected)

    @functools.wraps(test)
    def launch(**parameters):
        server = _fork_server(redirected)
        job = server.submit(_run_forks, test.__module__, test.__name__, parameters, ranks, backend)
        if failure := job.result():
            pytest.fail(failure, pytrace=False)

    return launch


# The same under `redirect_cuda`, with groups that are asked of NCCL.
on_cuda = functools.partial(on_sim, backend="nccl", redirected=True)


@functools.cache
def _fork_server(redirected):
    sim.build()
    return ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=_prepare, initargs=(redirected,)
    )


def _prepare(redirected):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.distributed.fsdp")
    sim.install()
    if redirected:
        sim.redirect_cuda()


def _run_forks(module, name, parameters, ranks, backend):
    """Return the first failure, or None."""
    body = functools.partial(getattr(importlib.import_module(module), name).__wrapped__, **parameters)
    context = multiprocessing.get_context("fork")
    children = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks or 1):
                receiver, sender = context.Pipe(duplex=False)
                group = ranks and {"backend": backend, "rank": rank, "world_size": ranks}
                children[receiver] = context.Process(target=_run_body, args=(body, group, folder, sender))
                children[receiver].start()
                sender.close()
            return _first_failure(set(children))
        finally:
            for child in children.values():
                child.kill()
                child.join()


def _first_failure(pending):
    while pending:
        ready = multiprocessing.connection.wait(pending, TIMEOUT_SECONDS)
        if not ready:
            return f"no result after {TIMEOUT_SECONDS} s"
        for receiver in ready:
            pending.remove(receiver)
            try:
                if failure := receiver.recv():
                    return failure
            except EOFError:
                return "the process died"
    return None


def _run_body(body, group, folder, sender):
    import torch

    try:
        os.chdir(folder)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        if group:
            torch.sim.set_device(group["rank"])
            torch.distributed.init_process_group(init_method=f"file://{folder}/store", **group)
        body()
        if group:
            torch.distributed.barrier()
    except BaseException:
        sender.send(traceback.format_exc())
    else:
        sender.send(None)
