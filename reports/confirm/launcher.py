"""Runs small reproductions on forked ranks, with none of the harness: plain PyTorch, gloo and a file store.

A reproduction marked `accelerator=True` uses the `sim` device, and nothing else from the package.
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
from torch import Tensor, nn

_REPRODUCTIONS: dict[str, tuple[Callable[[], object], int, bool]] = {}
_PATIENCE = 20


def reproduction(world_size: int = 2, accelerator: bool = False) -> Callable[[Any], Any]:
    def register(function: Callable[[], object]) -> Callable[[], object]:
        _REPRODUCTIONS[function.__name__] = (function, world_size, accelerator)
        return function

    return register


def device() -> torch.device:
    return torch.device("sim", dist.get_rank()) if hasattr(torch, "sim") else torch.device("cpu")


def layers(count: int = 3, width: int = 4) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count))).to(device())


def data(*shape: int) -> Tensor:
    """The same on every rank, so that an unsharded copy of the model is the oracle."""
    return torch.randn(shape or (2, 4), generator=torch.Generator().manual_seed(1)).to(device())


def distance(got: dict[str, Tensor], wanted: dict[str, Tensor]) -> str:
    worst = max(float((got[name].cpu() - tensor.cpu()).abs().max()) for name, tensor in wanted.items())
    return f"largest difference from plain PyTorch: {worst:.2g}"


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or _REPRODUCTIONS:
        if name not in _REPRODUCTIONS:
            sys.exit(f"There is no {name!r}. Choose from: {', '.join(_REPRODUCTIONS)}")
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            context = multiprocessing.get_context("fork")
            count = _REPRODUCTIONS[name][1]
            ranks = [context.Process(target=_rank, args=(name, rank, folder)) for rank in range(count)]
            for process in ranks:
                process.start()
            for rank, process in enumerate(ranks):
                process.join(_PATIENCE)
                if process.exitcode != 0:
                    print(f"  rank {rank}: {'hung' if process.is_alive() else f'died ({process.exitcode})'}")
                    process.kill()


def _rank(name: str, rank: int, folder: str) -> None:
    function, world_size, accelerator = _REPRODUCTIONS[name]
    torch.set_num_threads(1)
    os.chdir(folder)
    if accelerator:
        from fsdp_conformance import sim

        sim.install()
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
