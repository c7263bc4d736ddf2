"""The reference engine's training step and peak memory, as ratios to FSDP2's.

    python benchmarks/engine.py [--device sim|cpu|cuda] [--models small 25M] [--world-sizes 2 4]

Both engines train the same transformer with AdamW in the same processes. Their timed steps alternate, so
that load on the machine hits both alike. Peak memory needs a device with an allocator, so not `cpu`.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.distributed as dist
import torch.distributed.fsdp
import torch.multiprocessing
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import reference_impl.fsdp
from fsdp_conformance import sim

ENGINES = (reference_impl.fsdp, torch.distributed.fsdp)
BATCH, TOKENS = 2, 32


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    vocabulary: int
    timed_steps: int


SIZES = {"small": Size(64, 4, 256, 20), "25M": Size(512, 7, 2880, 8)}


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(size.width, 4, 4 * size.width, dropout=0.0, batch_first=True)
            for _ in range(size.layers)
        )
        self.head = nn.Linear(size.width, size.vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def make_step(
    engine: ModuleType, size: Size, mesh: DeviceMesh, foreach: bool | None = None
) -> Callable[[], None]:
    torch.manual_seed(0)
    model = Transformer(size)
    for module in (*model.blocks, model):
        engine.fully_shard(module, mesh=mesh)
    if isinstance(model, reference_impl.fsdp.FSDPModule):
        model.set_order_check(False)  # FSDP2 has no such check.
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    tokens = torch.randint(size.vocabulary, (BATCH, TOKENS)).to(mesh.device_type)

    def step() -> None:
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if mesh.device_type != "cpu":
            torch.accelerator.synchronize()

    for _ in range(2):  # The first step makes the optimizer's state; prefetching starts with the second.
        step()
    return step


def peak_bytes(engine: ModuleType, size: Size, mesh: DeviceMesh) -> int:
    gc.collect()
    baseline = torch.accelerator.memory_allocated()
    step = make_step(engine, size, mesh, foreach=False)  # Or the optimizer, not the engine, sets the peak.
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    step()
    return torch.accelerator.max_memory_allocated() - baseline


def median_seconds(size: Size, mesh: DeviceMesh) -> list[float]:
    steps = [make_step(engine, size, mesh) for engine in ENGINES]
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(size.timed_steps):
        for step, seconds in zip(steps, samples, strict=True):
            dist.barrier()
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in samples]


def run_rank(rank: int, world_size: int, device: str, models: list[str], folder: str) -> None:
    torch.set_num_threads(1)
    if device == "sim":
        sim.install()
    if device != "cpu":
        torch.accelerator.set_device_index(rank)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world_size)
    mesh = init_device_mesh(device, (world_size,))
    for name in models:
        ours, theirs = median_seconds(SIZES[name], mesh)
        step, memory = f"{ours * 1e3:.0f} / {theirs * 1e3:.0f} ms = {ours / theirs:.2f}×", "not measured"
        if device != "cpu":
            ours, theirs = (peak_bytes(engine, SIZES[name], mesh) for engine in ENGINES)
            memory = f"{ours / 1e6:.2f} / {theirs / 1e6:.2f} MB = {ours / theirs:.3f}×"
        if rank == 0:
            print(f"| {name} | {world_size} | {device} | {step} | {memory} |", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="sim")
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--world-sizes", nargs="+", type=int, default=[2, 4])
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print("| model | ranks | device | step, reference / FSDP2 | rank 0's peak memory, reference / FSDP2 |")
    print("|---|---|---|---|---|", flush=True)
    for world_size in args.world_sizes:
        with tempfile.TemporaryDirectory() as folder:
            arguments = (world_size, args.device, args.models, folder)
            torch.multiprocessing.start_processes(run_rank, arguments, world_size, start_method="fork")


if __name__ == "__main__":
    main()
