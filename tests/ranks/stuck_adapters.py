import atexit
import os
import time

import torch
import torch.distributed as dist

from fsdp_conformance import FSDPTest
from fsdp_conformance.adapters.bundled.reference import ReferenceAdapter
from fsdp_conformance.models import Stack


def hang_if(condition):
    if condition:
        time.sleep(600)


class StuckSetupOnOne(ReferenceAdapter):
    ranks = (1,)

    def setup(self, context):
        hang_if(context.rank in self.ranks)


class StuckSetupOnAll(StuckSetupOnOne):
    ranks = (0, 1)


class StuckCloseOnOne(ReferenceAdapter):
    ranks = (1,)

    def shard(self, model, plan, make_optimizer):
        sharded = super().shard(model, plan, make_optimizer)
        sharded.close = lambda: hang_if(dist.get_rank() in self.ranks)
        return sharded


class StuckCloseOnAll(StuckCloseOnOne):
    ranks = (0, 1)


class StuckAtExit(ReferenceAdapter):
    def preload(self):
        atexit.register(hang_if, True)


class SetsUp(ReferenceAdapter):
    def setup(self, context):
        os.environ["SET_BY_THE_ADAPTER"] = str(context.local_rank)
        torch.set_num_threads(2)


class Cases(FSDPTest):
    def test_sharding(self):
        self.drive(Stack)

    def test_set_up(self):
        self.assertIsInstance(self.adapter, ReferenceAdapter)
        self.assertEqual((os.environ["SET_BY_THE_ADAPTER"], torch.get_num_threads()), (str(self.rank), 2))
        print(os.getpid())
