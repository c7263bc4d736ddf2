import sys

import torch
import torch.distributed as dist

from fsdp_conformance import FSDPTest, FSDPTestMultiThread, needs_devices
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

    def test_what_gloo_lacks(self):
        own = torch.full((2,), self.rank + 1.0, device=self.device)
        part, whole = own.new_empty(1), own.new_empty(1, 4).to(torch.float8_e4m3fn)
        dist.reduce_scatter_tensor(part, own, dist._make_nccl_premul_sum(0.25))
        dist.all_gather_into_tensor(whole, own.to(whole.dtype))
        self.assertEqual((part.tolist(), whole.float().tolist()), ([0.75], [[1, 1, 2, 2]]))

    def test_gloo_stands_in_faithfully(self):
        self.assertEqual(dist.distributed_c10d._get_pg_default_device().type, "sim")
        with self.assertRaisesRegex(ValueError, "must be on one sim device"):
            dist.all_gather_into_tensor(torch.empty(2, device=self.device), torch.ones(1))

    def test_own_backend_on_a_shared_device(self):
        self.assertEqual((self.device.index, dist.get_backend()), (0, "simccl"))
        self.assertEqual(self.context.hooks.shared_by, self.rank)
        self.context.require_device_collectives("a race")

    def test_determinism(self):
        self.assertTrue(torch.are_deterministic_algorithms_enabled())
        with self.context.hooks.count_kernels() as kernels:
            torch.empty(4, device=self.device)
        self.assertEqual([name for name in kernels if "fill" in name], [])
        cuda = torch.backends.cuda
        self.assertFalse(
            cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
        )

    def test_leak(self):
        meter = self.memory_meter()
        kept = [torch.ones(1000, device=self.device) for _ in range(3)]
        meter.check("after the step", meter.on_device(), len(kept))

    def test_network_fault(self):
        raise dist.DistBackendError("NCCL error: ncclSystemError: a system call failed")


class Three(FSDPTest):
    world_size = 3

    def test_training(self):
        self.start(MLP).train(1)


class Threads(FSDPTestMultiThread):
    def test_collectives_follow_each_ranks_stream(self):
        own = torch.zeros(2, device=self.device)
        with torch.sim.stream(torch.sim.Stream()):
            for _ in range(5 * self.rank):
                self.context.hooks.delay()
            dist.all_reduce(total := torch.ones_like(own).add_(self.rank))
            self.assertEqual(total.tolist(), [sum(range(self.world_size + 1))] * 2)


class Reference(FSDPTest):
    def test_the_host_runs_ahead(self):
        drive, idle = self.drive(MLP), torch.sim.Stream()
        drive.preload(2)
        drive.train(1)

        def scenario(before, after):
            before()
            drive.train(1)
            with idle:
                after()

        self.assertTrue(self.overlaps(scenario))


class Prefetches(FSDPTest):
    world_size = 1

    def test_compute_is_busy_before_the_step(self):
        def scenario(drive):
            drive.preload(4)
            for _ in range(2):
                drive.accumulate()
                drive.evaluate(route=(0,))
                drive.rank.hooks.delay()  # An abandoned prefetch that is not held back itself ends meanwhile.
                drive.step()

        self.check_timing_independence(MLP, scenario)


class Sleeps(FSDPTest):
    def test_hours_pass_in_their_order(self):
        hour, value = 7_200_000_000_000, torch.zeros(1, device=self.device)
        slow, fast = torch.Stream(self.device), torch.Stream(self.device)
        with slow:
            torch.sim._sleep(2 * hour)
            value.mul_(10)
        with fast:
            torch.sim._sleep(hour)
            dist.all_reduce(value.add_(1))
        self.assertEqual((slow.query(), fast.query()), (False, False))
        torch.accelerator.synchronize()
        self.assertEqual(value.item(), 20)

    def test_queued_work_is_not_held_memory(self):
        meter = self.memory_meter()

        def queue_a_sum():
            torch.sim._sleep(7_200_000_000_000)
            dist.all_reduce(torch.full((1000,), 61.5, device=self.device))

        queue_a_sum()
        self.assertEqual(meter.on_host(), 0)
        queue_a_sum()
        self.assertNotIn(123, meter.values_held())
