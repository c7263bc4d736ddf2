"""What someone's own test file may do with the two bases. Some of these tests fail on purpose."""

import os
import sys
import threading
import unittest
import warnings

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized, parameterized_class

from fsdp_conformance import FSDPTest, FSDPTestMultiThread, needs_devices


class EitherBase:
    def setUp(self):
        self.set_up_on = self.rank

    def tearDown(self):
        if self._testMethodName == "test_tear_down" and self.rank == 1:
            raise ValueError("from tearDown")

    def rank_sum(self):
        total = torch.tensor([self.rank + 1], device=self.device)
        dist.all_reduce(total)
        return total.item()

    def test_group_is_ready(self):
        self.assertEqual((dist.get_rank(), dist.get_world_size()), (self.rank, 2))
        self.assertEqual(self.rank_sum(), 3)

    def test_set_up(self):
        self.assertEqual(self.exchange(self.set_up_on), [0, 1])

    def test_large_exchange(self):
        sizes = [10 << 20, 5]
        self.assertTrue(self.exchange(b"ab" * sizes[self.rank]) == [b"ab" * size for size in sizes])

    def test_tear_down(self):
        self.assertEqual(self.rank_sum(), 3)

    @parameterized.expand([(1, 1), (3, 6)])
    def test_expanded(self, world_size, total):
        self.assertEqual((self.world_size, self.rank_sum()), (world_size, total))

    def test_inline(self):
        self.assertExpectedInline(str(self.rank_sum()), """3""")

    def test_wrong_inline(self):
        self.assertExpectedInline(str(self.rank_sum()), """4""")

    def test_sub_tests(self):
        for number in range(4):
            with self.subTest(number=number):
                self.assertFalse(number % 2 and self.rank == 1)

    def test_grid(self):
        seen = []
        self.run_subtests({"a": [1, 2], "b": "xy"}, lambda c, a, b: seen.append(f"{a}{b}{c}"), "!")
        self.assertEqual(seen, ["1x!", "1y!", "2x!", "2y!"])

    def test_wrong_cell(self):
        self.run_subtests({"a": [1, 2], "b": [3, 4]}, lambda a, b: self.assertNotEqual(a * b, 6))

    def test_skip_on_one_rank(self):
        if self.rank == 1:
            self.skipTest("rank 1 would rather not")
        self.rank_sum()

    def test_plain_assert(self):
        values = [self.rank, 7]
        assert values[0] + values[1] == 7

    def test_root_cause(self):
        if self.rank == 1:
            raise KeyError("the root cause")
        self.rank_sum()

    def test_output(self):
        print(f"printed on {self.rank}")
        print(f"complained on {self.rank}", file=sys.stderr)
        warnings.warn(f"warned on {self.rank} of {type(self).__name__}", FutureWarning, stacklevel=1)

    @needs_devices(2)
    def test_needs_devices(self):
        self.fail("there are no devices")


class TestProcesses(EitherBase, FSDPTest):
    def test_ranks_are_apart(self):
        self.assertEqual(len(set(self.exchange(os.getpid()))), 2)

    def test_pytest_skip(self):
        pytest.skip("in pytest's way")

    @unittest.skip("by decorator")
    def test_decorated_skip(self):
        self.fail("it was skipped")

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.assertEqual(self.rank, 0)


class TestThreads(EitherBase, FSDPTestMultiThread):
    def test_ranks_are_apart(self):
        self.assertEqual(len(set(self.exchange(os.getpid()))), 1)
        self.assertEqual(len(set(self.exchange(threading.get_ident()))), 2)


@parameterized_class(("world_size", "total"), [(1, 1), (3, 6)])
class TestProcessClasses(FSDPTest):
    def test_sum(self):
        self.assertEqual(EitherBase.rank_sum(self), self.total)


@parameterized_class(("world_size", "total"), [(1, 1), (3, 6)])
class TestThreadClasses(FSDPTestMultiThread):
    def test_sum(self):
        self.assertEqual(EitherBase.rank_sum(self), self.total)


class TestSizeAsProperty(FSDPTest):
    @property
    def world_size(self):
        return 3

    def test_sum(self):
        self.assertEqual(EitherBase.rank_sum(self), 6)


if __name__ == "__main__":
    unittest.main()
