import sys

import torch
import torch.distributed as dist

from fsdp_conformance import FSDPTest, needs_devices
from fsdp_conformance.models import MLP


class Cases(FSDPTest):
    def test_training(self):
        self.start(MLP).train(2)

    def test_shared_collectives(self):
        self.assertEqual((self.device, dist.get_backend()), (torch.device("sim", 0), "gloo"))
        own, peer = torch.full((2,), self.rank + 1.0, device=self.device), 1 - self.rank
        whole, part, received = own.new_empty(2, 2), own.new_empty(1), own.new_empty(2)
        kernels = torch._C._dispatch_dump("c10d::allreduce_")
        self.assertIn("host_staging.py", kernels)
        with self.collectives() as seen:
            dist.all_gather_into_tensor(whole, own)
            dist.reduce_scatter_tensor(part, own, dist.ReduceOp.AVG, async_op=True).wait()
            sending = dist.isend(own, peer)
            dist.recv(received, peer)
            sending.wait()
            (summed,) = dist.all_reduce(own, async_op=True).get_future().wait()
            dist.barrier()
        results = [tensor.tolist() for tensor in (whole, part, received, own, summed)]
        self.assertEqual(results, [[[1, 1], [2, 2]], [1.5], [peer + 1] * 2, [3, 3], [3, 3]])
        kinds = ["all_gather", "reduce_scatter", "send", "recv", "all_reduce", "barrier"]
        self.assertEqual([collective.kind for collective in seen], kinds)

    @needs_devices(2)
    def test_two_devices(self):
        self.fail("there is only one")

    def test_spawned(self):
        self.assertNotIn("fsdp_conformance.ranks.forkserver", sys.modules)
        self.assertEqual(self.exchange(self.device.index), [0, 1])
        self.start(MLP).train(1)
