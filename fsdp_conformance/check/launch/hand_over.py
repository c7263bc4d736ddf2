"""Inside a user's command: catches the moment at which it would start its ranks, and tells `check`.

torchrun, Accelerate, TRL, torchtune and `fabric run` all end in PyTorch's `launch_agent`. A script that
starts its own ranks, or is started by `srun`, shows itself only when it spawns or joins a process group. By
then it may have written files, so `check` runs the command afresh and takes over as that script starts.
"""

import json
import os
import shutil
import sys
import threading
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from fsdp_conformance.imports.patching import when_imported

VARIABLE = "FSDP_CONFORMANCE_LAUNCH"
#: "NODES RANKS_ON_EACH", from a launcher that starts other programs than Python's.
SIZES = "FSDP_CONFORMANCE_SIZES"


@dataclass(frozen=True)
class Orders:
    #: The file to write the `Notice` to.
    notice: str
    device: str
    device_count: int
    #: The environment that `check` runs in, by its `sys.prefix`.
    prefix: str
    own_launcher: tuple[str, int, int] | None


@dataclass(frozen=True)
class Notice:
    words: list[str]
    nodes: int
    per_node: int
    variables: dict[str, str]
    folder: str
    is_own_launcher: bool = False
    has_virtual_local_rank: bool = False
    obstacle: str = ""


def program_of(words: list[str]) -> str:
    """Without its folder, which may differ from run to run."""
    return " ".join(words[:2]) if words[0] in ("-m", "-c") else os.path.basename(words[0])


def watch_for_launch() -> None:
    _LaunchWatcher(Orders(**json.loads(os.environ[VARIABLE]))).install()


class _LaunchWatcher:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        module = sys.orig_argv[-len(sys.argv) :][:1] if sys.argv[:1] in (["-m"], ["-c"]) else []
        self._words = [*sys.argv[:1], *module, *sys.argv[1:]]

    def install(self) -> None:
        if (known := self._orders.own_launcher) and program_of(self._words) == known[0]:
            self._tell(self._words, known[1], known[2])
        when_imported("torch", self._adapt_torch)
        when_imported("torch.distributed.run", self._count_devices)
        # A live run may hold the port, and the ranks get another.
        when_imported("accelerate.utils.launch", lambda m: setattr(m, "is_port_in_use", lambda *_: False))

    def _adapt_torch(self, torch: Any) -> None:
        from torch.distributed.launcher import api
        from torch.optim.optimizer import register_optimizer_step_post_hook

        api.launch_agent = self._launch
        torch.distributed.distributed_c10d.rendezvous = self._join
        torch.multiprocessing.spawn = torch.multiprocessing.start_processes = self._spawn
        register_optimizer_step_post_hook(self._train_alone)
        if self._orders.device == "sim":
            from fsdp_conformance import sim

            sim.redirect_cuda()  # launchers count GPUs, and test the precision that they are asked for

    def _count_devices(self, run: Any) -> None:
        count = self._orders.device_count
        run.determine_local_world_size = lambda given: int(given) if str(given).strip().isdecimal() else count

    def _launch(self, config: Any, entrypoint: Any, args: list[str], *_: Any, **__: Any) -> NoReturn:
        sizes = config.max_nodes, config.nproc_per_node
        os.environ.update(ROLE_NAME=config.role, TORCHELASTIC_MAX_RESTARTS=str(config.max_restarts))
        os.environ["TORCHELASTIC_RUN_ID"] = config.run_id or "none"
        is_virtual = getattr(config, "virtual_local_rank", False)
        if not isinstance(entrypoint, str):
            if entrypoint.__name__ != "run_script_path":
                self._tell(self._words, *sizes, is_own_launcher=True)
            self._tell(args, *sizes, has_virtual_local_rank=is_virtual)
        if os.path.basename(entrypoint).startswith("python") and args[0] == "-u":
            self._tell(args[1:], *sizes, has_virtual_local_rank=is_virtual)
        # With --no-python: it runs as rank 0 would, until its Python program shows itself.
        world = {"WORLD_SIZE": str(sizes[0] * sizes[1]), "LOCAL_WORLD_SIZE": str(sizes[1])}
        own = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", SIZES: "{} {}".format(*sizes)}
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        os.execve(
            shutil.which(entrypoint) or entrypoint, [entrypoint, *args], os.environ | world | own | address
        )

    def _join(self, url: str, rank: int = -1, world_size: int = -1, **_: Any) -> NoReturn:
        world = world_size if world_size > 0 else int(os.getenv("WORLD_SIZE", "0"))
        nodes, per_node = map(int, os.getenv(SIZES, f"1 {world if world > 1 else 0}").split())
        self._tell(self._words, nodes, per_node, is_own_launcher=True)

    def _spawn(self, fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> NoReturn:
        self._tell(self._words, 1, nprocs, is_own_launcher=True)

    def _train_alone(self, *_: Any) -> NoReturn:
        obstacle = (
            f"`{program_of(self._words)}` trains in one process, without starting ranks. Give `check` the "
            "launcher too, such as `torchrun --nproc-per-node 2`, or an Accelerate config that turns FSDP on."
        )
        self._tell(self._words, 1, 1, obstacle=obstacle)

    def _tell(self, words: list[str], nodes: int, per_node: int, **more: Any) -> NoReturn:
        if os.path.realpath(sys.prefix) != self._orders.prefix:
            more["obstacle"] = (
                f"The command runs the Python of {sys.prefix}, and `check` that of {self._orders.prefix}. "
                "Run `check` from the command's environment."
            )
        notice = Notice(list(words), nodes, per_node, dict(os.environ), os.getcwd(), **more)
        draft = Path(f"{self._orders.notice}.{os.getpid()}")
        draft.write_text(json.dumps(asdict(notice)))
        draft.replace(self._orders.notice)
        while True:  # the run ends it
            threading.Event().wait()
