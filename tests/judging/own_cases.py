import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_conformance import FSDPTest, Precision, Workload, floats, grid
from fsdp_conformance.models import MLP


class Unrun(FSDPTest):
    async def test_coroutine(self):
        raise AssertionError

    def test_generator(self):
        yield
        raise AssertionError

    @grid(size=[1])
    async def test_in_a_grid(self, size):
        raise AssertionError

    def test_class_cleanup(self):
        self.addClassCleanup(lambda: 1 / self.rank)


class Recomputed(nn.Dropout):
    def forward(self, x):
        return checkpoint(lambda x: super(Recomputed, self).forward(x.tanh()) ** 2, x, use_reentrant=False)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) / 4


LAYERS = {
    "light": lambda: nn.Dropout(0.05),
    "heavy": lambda: nn.Dropout(0.5),
    "recomputed": lambda: Recomputed(0.5),
    "noise": Noise,
    "kernel": nn.RReLU,
}


def with_layer(name):
    model = MLP()
    model.blocks[1] = nn.Sequential(model.blocks[1], LAYERS[name]())
    return model


class Random(FSDPTest):
    @grid(layer=LAYERS)
    def test_correct(self, layer):
        self.start(lambda: with_layer(layer), precision=Precision(torch.bfloat16)).train(3)

    @grid(layer=LAYERS)
    def test_large_updates(self, layer):
        trial = self.start(lambda: with_layer(layer))
        trial.sharded.optimizer.param_groups[0]["lr"] *= 1.5
        trial.train(3)

    def test_attention(self):
        self.start(lambda: Workload(nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5), floats(3, 2, 8))).train(
            2
        )

    def test_wide_tolerance(self):
        exact = {"weight": torch.ones(9)}
        self.compare.close(
            "update of",
            {"weight": exact["weight"] * 1.5},
            {"weight": exact["weight"] * 1.1},
            exact,
            torch.float32,
        )


class Pending(FSDPTest):
    def test_slow(self):
        self.meet_late(wait_first=False)

    def test_deadlocked(self):
        self.meet_late(wait_first=True)

    def meet_late(self, wait_first):
        """Rank 1 waits for rank 0, which has an all-reduce pending that rank 1 issues only afterwards."""
        other, total = dist.new_group(), torch.ones(1)
        if self.rank == 0:
            work = dist.all_reduce(total, async_op=True)
            if wait_first:
                work.wait()
            time.sleep(3)
            dist.barrier(other)
        else:
            dist.barrier(other)
            work = dist.all_reduce(total, async_op=True)
        work.wait()
        assert total.item() == 2
