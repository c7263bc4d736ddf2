"""`check` beside one plain run of a script on `sim`, and on a model ten times as large.

    python benchmarks/check.py [SCRIPT [ARGS...]]

Times are medians of whole processes, on two ranks. Memory is the peak proportional set size of all of them.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist
from harness import MEGABYTE, memory_of_tree

from fsdp_conformance.ranks.cluster.link import listen

OWN_SCRIPT = str(Path(__file__).with_name("check_training.py").resolve())
HOST, ROUNDS = "127.0.0.1", 3
ON_SIM = (
    "import runpy, sys; from fsdp_conformance import sim; sim.redirect_cuda(); "
    "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)


def measure(commands: list[tuple[list[str], dict[str, str]]]) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        started, peak = time.perf_counter(), 0
        processes = [
            subprocess.Popen(words, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL)
            for words, variables in commands
        ]
        for process in processes:
            while process.poll() is None:
                try:
                    process.wait(0.5)
                except subprocess.TimeoutExpired:
                    peak = max(peak, sum(memory_of_tree(each.pid) for each in processes))
        if any(process.returncode for process in processes):
            sys.exit(f"{commands[0][0]} failed or found something, so its time means nothing.")
        return time.perf_counter() - started, peak


def run_plainly(script: list[str]) -> tuple[float, int]:
    """Without torchrun, whose own import of torch would flatter the check."""
    listener = listen(HOST)
    port = listener.getsockname()[1]
    _store = dist.TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = {"MASTER_ADDR": HOST, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    words = [sys.executable, "-c", ON_SIM, *script]
    return measure([(words, shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"])


def check(script: list[str]) -> tuple[float, int]:
    return measure([([sys.executable, "-m", "fsdp_conformance", "check", "--fsdp-device=sim", *script], {})])


def main() -> None:
    script = [str(Path(sys.argv[1]).resolve()), *sys.argv[2:]] if sys.argv[1:] else [OWN_SCRIPT]
    rounds = [(run_plainly(script)[0], check(script)[0]) for _ in range(ROUNDS)]
    plain, checked = map(statistics.median, zip(*rounds, strict=True))
    print(f"check / a plain run: {checked:.1f} / {plain:.1f} s = {checked / plain:.2f}×", flush=True)
    (small, low), (large, high) = (check([OWN_SCRIPT, "--layers", layers]) for layers in ("3", "30"))
    print(f"ten times the model: {large:.1f} / {small:.1f} s = {large / small:.2f}×")
    print(f"  {high / MEGABYTE:.0f} / {low / MEGABYTE:.0f} MB = {high / low:.2f}×")


if __name__ == "__main__":
    main()
