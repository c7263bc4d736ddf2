"""Cases that leave files in the working folder to say where they are."""

import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from fsdp_conformance import FSDPTest


class TestWaiting(FSDPTest):
    def test_1_quick(self):
        self.assertEqual(self.exchange(self.rank), [0, 1])

    def test_2_waits_to_go_on(self):
        tempfile.mkdtemp()
        own = self.context.shared_folder() / str(self.rank)
        own.write_text(str(Path.cwd()))
        Path("waiting").touch()
        while not Path("go-on").exists():
            time.sleep(0.05)
        ones = torch.ones(1)
        dist.all_reduce(ones)
        self.assertEqual((ones.item(), own.read_text()), (2, str(Path.cwd())))

    def test_3_quick(self):
        self.assertEqual(self.exchange(self.rank), [0, 1])
