"""Small collectives take direct sockets, and all others the backend, with the same results."""

from unittest import mock

import torch
import torch.distributed as dist

from fsdp_conformance import FSDPTest, grid, needs_devices
from fsdp_conformance.sim import local_links


@needs_devices(1)
class TestLinks(FSDPTest):
    world_size = 3

    def setUp(self):
        if self.device.type != "sim":
            self.skipTest("the links are sim's")

    def check_sum_and_gather(self, group, length):
        own = torch.arange(length, dtype=torch.float32, device=self.device) + self.rank
        rows = [torch.empty_like(own) for _ in range(3)]
        dist.all_gather(rows, own, group=group)
        assert [row.tolist() for row in rows] == [list(range(rank, rank + length)) for rank in range(3)]
        dist.all_reduce(own, group=group)
        assert own.tolist() == list(range(3, 3 * length + 3, 3))

    @grid(length=(0, 1, local_links.MOST_BYTES // 4, local_links.MOST_BYTES // 4 + 1))
    def test_around_the_largest_size(self, length):
        for _ in range(3):
            self.check_sum_and_gather(dist.group.WORLD, length)
        assert local_links.links_of(dist.group.WORLD, None) is not None

    def test_ranks_on_different_machines(self):
        group = dist.new_group()
        with mock.patch.object(local_links, "_network", lambda: str(self.rank % 2)):
            self.check_sum_and_gather(group, 5)
        assert local_links.links_of(group, None) is None
