"""The tests that harness.py times. `BENCHMARK` holds "base body classes cases-per-class"."""

import copy
import importlib
import os
import signal
import unittest
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

BASE, BODY, CLASSES, CASES = os.environ["BENCHMARK"].split()


def train(self: Any) -> None:
    """Three steps of FSDP2 on a small MLP, beside the same model unsharded."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    sharded, mesh = copy.deepcopy(plain), init_device_mesh("cpu", (self.world_size,))
    for unit in (sharded[0], sharded[2], sharded):
        fully_shard(unit, mesh=mesh)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (plain, sharded)]
    for _ in range(3):
        batches = torch.randn(self.world_size, 4, 8)
        plain(batches).square().mean().backward()
        sharded(batches[self.rank]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for expected, found in zip(plain.parameters(), sharded.parameters(), strict=True):
        torch.testing.assert_close(found.full_tensor(), expected)  # type: ignore[attr-defined]


def empty(self: Any) -> None:
    pass


def death(self: Any) -> None:
    if self.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def deadlock(self: Any) -> None:
    if self.rank == 0:
        dist.barrier()


def _base() -> type:
    if BASE == "unittest":
        return unittest.TestCase
    if BASE == "ours":
        return importlib.import_module("fsdp_conformance").FSDPTest
    base = getattr(importlib.import_module("torch.testing._internal.common_fsdp"), BASE)
    torch.accelerator.device_count = lambda: 2  # without two accelerators, PyTorch skips every test
    return base


for _number in range(int(CLASSES)):
    _tests = {f"test_{index}": globals()[BODY] for index in range(int(CASES))}
    globals()[f"Test{_number}"] = type(f"Test{_number}", (_base(),), {"world_size": 2, **_tests})
