"""Runs small reproductions on forked ranks, with none of the harness: plain PyTorch, gloo and a file store.

A reproduction that needs an accelerator uses the `sim` device, and nothing of the package that judges.
"""

import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist

_REPRODUCTIONS: dict[str, tuple[Callable[[], object], int, bool]] = {}
_PATIENCE = 20


def reproduction(world_size: int = 2, accelerator: bool = False) -> Callable[[Any], Any]:
    def register(function: Callable[[], object]) -> Callable[[], object]:
        _REPRODUCTIONS[function.__name__] = (function, world_size, accelerator)
        return function

    return register


def main(redirect_cuda: bool = False) -> None:
    """`redirect_cuda`: the library knows only CUDA, so every reproduction runs on `sim` under that name."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or _REPRODUCTIONS:
        if name not in _REPRODUCTIONS:
            sys.exit(f"There is no {name!r}. Choose from: {', '.join(_REPRODUCTIONS)}")
        if redirect_cuda or _REPRODUCTIONS[name][2]:
            from fsdp_conformance import sim

            sim.build()  # A rank that had to would be taken for hung.
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            context = multiprocessing.get_context("fork")
            count = _REPRODUCTIONS[name][1]
            ranks = [
                context.Process(target=_rank, args=(name, r, folder, redirect_cuda)) for r in range(count)
            ]
            for process in ranks:
                process.start()
            for rank, process in enumerate(ranks):
                process.join(_PATIENCE)
                if process.exitcode != 0:
                    print(f"  rank {rank}: {'hung' if process.is_alive() else f'died ({process.exitcode})'}")
                    process.kill()


def _rank(name: str, rank: int, folder: str, redirect_cuda: bool) -> None:
    function, world_size, accelerator = _REPRODUCTIONS[name]
    torch.set_num_threads(1)
    os.chdir(folder)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
    accelerator = accelerator or redirect_cuda
    if accelerator:
        from fsdp_conformance import sim

        sim.redirect_cuda() if redirect_cuda else sim.install()
        torch.accelerator.set_device_index(rank)
    backend = "cpu:gloo,sim:simccl" if accelerator else "gloo"
    dist.init_process_group(
        backend, store=dist.FileStore("store", world_size), rank=rank, world_size=world_size
    )
    try:
        outcome = str(function())
    except BaseException as error:  # a checkpoint's errors are no `Exception`s
        outcome = f"raised {type(error).__name__}: {error}"
    # One write, so that the ranks' lines stay whole.
    os.write(1, f"  rank {rank}: {' '.join(outcome.split())[:200]}\n".encode())
    os._exit(0)
