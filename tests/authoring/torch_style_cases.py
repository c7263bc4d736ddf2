"""Written as a test for PyTorch's own bases would be, but for the import."""

import os

import torch
import torch.distributed as dist

from fsdp_conformance.torch_testing import (
    FSDPTest,
    FSDPTestContinuous,
    FSDPTestMultiThread,
    get_devtype,
    instantiate_parametrized_tests,
    parametrize,
    skip_if_lt_x_gpu,
    subtest,
)

device_type = get_devtype()


class Base(FSDPTest):
    @property
    def world_size(self):
        raise NotImplementedError

    def test_group(self):
        total = torch.ones(2, device=device_type)
        dist.all_reduce(total, group=self.process_group)
        self.assertEqual(total, torch.full((2,), 3.0))


class TestDerived(Base):
    world_size = 3


class TestThreads(FSDPTestMultiThread):
    def perThreadSetUp(self):
        self.own = self.rank

    def test_set_up(self):
        self.assertEqual(self.own, dist.get_rank())


@instantiate_parametrized_tests
class TestContinuous(FSDPTestContinuous):
    @parametrize("atol", [0.1, subtest(0.001, name="tight")])
    @parametrize("dtype, key", [(torch.float32, "a")])
    def test_close(self, atol, dtype, key):
        self.assertEqual(
            {key: [torch.ones(2, dtype=dtype)]}, {key: [torch.full((2,), 1.01)]}, atol=atol, rtol=0
        )

    @skip_if_lt_x_gpu(4)
    def test_needs_four(self):
        raise AssertionError

    def test_surroundings(self):
        import torch.distributed.optim

        torch.sim._sleep(100)
        self.assertEqual((torch.cuda.device_count(), torch.SET_BY_CONFTEST), (3, os.getpid()))
