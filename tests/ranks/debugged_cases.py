import torch
import torch.distributed as dist

from fsdp_conformance import FSDPTest


def halve(x, rank):
    if rank == 1:
        return x / 2  # only a rank gets here
    if rank > 1:
        return x / 4  # nobody gets here
    return x


class Cases(FSDPTest):
    def test_breakpoint(self):
        secret = 40 + self.rank
        if self.rank == 1:
            breakpoint()
            halve(0, 0)
        dist.all_reduce(halve(torch.ones(1), self.rank))
        self.assertEqual(secret, 40 + self.rank)

    def test_raises(self):
        secret = 50 + self.rank
        if self.rank == 1:
            raise ValueError(f"a secret of {len(str(secret))} digits")
        dist.all_reduce(torch.ones(1))

    def test_halves(self):
        self.assertEqual(halve(2, self.rank), 2 - self.rank)
