"""Makes a process what torchrun would make it: its variables, and its way to the other ranks."""

import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.launcher import api

from fsdp_conformance.check.launch.sizes import Sizes
from fsdp_conformance.ranks.node import LOOPBACK
from fsdp_conformance.sim.names import DEVICE_COUNT, DEVICE_COUNT_VARIABLE

_DEFAULTS = {
    "ROLE_NAME": "default",
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_MAX_RESTARTS": "0",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
}


def become_rank(
    rank: int, sizes: Sizes, device: str, listener: socket.socket, scratch: str, *, is_virtual: bool
) -> dist.Store | None:
    """Rank 0 gets the store, which it has to keep."""
    port = listener.getsockname()[1]
    address = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    numbers = _numbers(rank, sizes) | ({"LOCAL_RANK": 0} if is_virtual else {})
    os.environ.update(_DEFAULTS | os.environ | address | {name: str(n) for name, n in numbers.items()})
    os.environ["TORCHELASTIC_ERROR_FILE"] = os.path.join(scratch, f"error-{rank}.json")
    first = rank if is_virtual else rank - rank % sizes.per_node
    _show_devices(device, first, 1 if is_virtual else sizes.per_node)
    _meet_at(address)
    _be_the_spawned_process(rank % sizes.per_node, sizes)
    if rank:
        listener.close()
        return None
    # Our own socket: left to itself, the store listens on every interface.
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _numbers(rank: int, sizes: Sizes) -> dict[str, int]:
    node, local = divmod(rank, sizes.per_node)
    numbers = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node}
    numbers |= {"WORLD_SIZE": sizes.ranks, "ROLE_WORLD_SIZE": sizes.ranks, "TORCHELASTIC_RESTART_COUNT": 0}
    numbers |= {"LOCAL_WORLD_SIZE": sizes.per_node, "GROUP_WORLD_SIZE": sizes.nodes}
    # Scripts and libraries read these in place of torchrun's.
    others = {"NODE_RANK": node, "SLURM_PROCID": rank, "SLURM_LOCALID": local, "SLURM_NODEID": node}
    others |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), sizes.ranks)
    others |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), sizes.nodes)
    others |= dict.fromkeys(
        ("SLURM_NTASKS_PER_NODE", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), sizes.per_node
    )
    return numbers | {name: number for name, number in others.items() if name in os.environ}


def _show_devices(device: str, first: int, count: int) -> None:
    """A node's ranks see that node's devices."""
    if device in ("cpu", "sim"):
        os.environ.update({DEVICE_COUNT_VARIABLE: str(min(count, DEVICE_COUNT)), "CUDA_VISIBLE_DEVICES": ""})
    elif device == "cuda":
        given = os.getenv("CUDA_VISIBLE_DEVICES")
        visible = given.split(",") if given else list(map(str, range(first + count)))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[first : first + count])


def _meet_at(address: dict[str, str]) -> None:
    rendezvous = dist.distributed_c10d.rendezvous

    def meet_here(url: str, *args: Any, **kwargs: Any) -> Any:
        """A script's own address would be in use, or open to the network."""
        os.environ.update(address)
        return rendezvous("env://", *args, **kwargs)

    dist.distributed_c10d.rendezvous = meet_here  # type: ignore[assignment]


def _be_the_spawned_process(local_rank: int, sizes: Sizes) -> None:
    def spawn(fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        if nprocs != sizes.per_node:
            raise RuntimeError(f"the script starts {nprocs} processes, so give --nproc-per-node {nprocs}")
        fn(local_rank, *args)

    def launch(config: Any, entrypoint: Callable[..., Any], args: list[Any], *_: Any, **__: Any) -> Any:
        return dict.fromkeys(range(sizes.ranks), entrypoint(*args))

    torch.multiprocessing.spawn = torch.multiprocessing.start_processes = spawn  # type: ignore[assignment]
    api.launch_agent = launch  # type: ignore[assignment]
