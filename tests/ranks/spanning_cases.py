"""A case of each kind, for ranks on one node or two. `NODE` is a node's name, set by its launcher."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from fsdp_conformance import FSDPTest, FSDPTestMultiThread, fresh_process


def total():
    ones = torch.ones(1)
    dist.all_reduce(ones)
    return ones.item()


class TestVerdicts(FSDPTest):
    def test_crash(self):
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        total()

    def test_deadlock(self):
        if self.rank == 0:
            total()

    def test_failure(self):
        self.assertEqual(self.rank, 0)

    @fresh_process()
    def test_fresh_process(self):
        dist.init_process_group("gloo")
        self.assertEqual(total(), 2)

    def test_nodes(self):
        print(os.environ["NODE"])

    def test_shared_folder(self):
        folder = self.context.shared_folder()
        (folder / str(self.rank)).touch()
        self.exchange(None)
        self.assertEqual(len(list(folder.iterdir())), 2)


class TestThreads(FSDPTestMultiThread):
    def test_sum(self):
        self.assertEqual(total(), 2)


class TestLosingANode(FSDPTest):
    def test_1_before(self):
        self.assertEqual(total(), 2)

    def test_2_during(self):
        total()
        Path("waiting").touch()
        while total():
            time.sleep(0.05)

    def test_3_after(self):
        self.assertEqual(total(), 2)
