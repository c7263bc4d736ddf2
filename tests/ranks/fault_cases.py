"""One case for each fault, on the last rank alone and on all ranks."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import weakref

import torch
import torch.distributed as dist

from fsdp_conformance import FSDPTest, FSDPTestMultiThread, grid

VARIABLE = "LEFT_BY_A_CASE"


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("it holds a lock")
        self.lock = threading.Lock()


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def exception():
    raise ValueError("on purpose")


def unpicklable_exception():
    raise Unpicklable


def unprintable_exception():
    raise Unprintable


def system_exit():
    sys.exit(0)


def hard_exit():
    os._exit(0)


def segfault():
    ctypes.string_at(0)


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def sigstop():
    os.kill(os.getpid(), signal.SIGSTOP)


def endless_loop():
    while True:
        time.sleep(0.001)


def holding_the_interpreter():
    while True:
        ctypes.PyDLL(None).sleep(1000)


def flood():
    for _ in range(200):
        os.write(1, b"\xff\0" + b"x" * 100_000 + b"\n")
    print("the last line")


def endless_flood():
    while True:
        print("x" * 100_000)


def destroyed_group():
    dist.destroy_process_group()


def default_dtype():
    torch.set_default_dtype(torch.float64)


def grad_mode():
    torch.set_grad_enabled(False)


def environment():
    os.environ[VARIABLE] = "1"
    del os.environ["OMP_NUM_THREADS"]


def working_folder():
    os.chdir(tempfile.gettempdir())


def warnings_as_errors():
    warnings.simplefilter("error")


def closed_output():
    sys.stdout.close()


FAULTS = [
    *(exception, unpicklable_exception, unprintable_exception, system_exit, hard_exit, segfault, sigkill),
    *(sigstop, endless_loop, holding_the_interpreter, flood, endless_flood, destroyed_group),
    *(default_dtype, grad_mode, environment, working_folder, warnings_as_errors, closed_output),
]


def total():
    ones = torch.ones(4)
    dist.all_reduce(ones)
    return ones[0].item()


class EitherBase:
    def strike(self, fault, on):
        total()
        if on == "all" or self.rank == self.world_size - 1:
            fault()

    def test_healthy(self):
        self.assertEqual(total(), self.world_size)
        self.assertEqual(torch.ones(1).dtype, torch.float32)
        self.assertTrue(torch.is_grad_enabled())
        self.assertEqual((VARIABLE in os.environ, "OMP_NUM_THREADS" in os.environ), (False, True))
        self.assertNotEqual(os.getcwd(), tempfile.gettempdir())
        warnings.warn("only a warning", stacklevel=1)
        print("healthy")

    def test_missing_collective(self):
        if self.rank != self.world_size - 1:
            total()


class Processes(EitherBase, FSDPTest):
    @grid(fault=FAULTS, on=("one", "all"))
    def test_fault(self, fault, on):
        self.strike(fault, on)
        total()

    @grid(on=("one", "all"))
    def test_hang_in_teardown(self, on):
        self.addCleanup(self.strike, endless_loop, on)

    def test_group_destroyed_last(self):
        self.strike(destroyed_group, "all")

    def test_each_in_its_own_group(self):
        groups = [dist.new_group() for _ in range(self.world_size)]
        dist.all_reduce(torch.ones(4), group=groups[self.rank])

    @grid(on=("one", "all"))
    def test_missing_send(self, on):
        self.strike(lambda: dist.recv(torch.ones(4), 1 - self.rank), on)

    def test_collective_left_pending(self):
        self.strike(lambda: dist.all_reduce(torch.ones(4), async_op=True), "one")

    def test_slow_rank(self):
        self.strike(lambda: time.sleep(3), "one")
        total()

    def test_locals_die_with_their_frame(self):
        def hold_for_a_while():
            tensor = torch.ones(1)
            time.sleep(1.5)
            return weakref.ref(tensor)

        self.addCleanup(gc.enable)
        gc.disable()
        self.assertIsNone(hold_for_a_while()())

    def test_skip_then_hang(self):
        with self.subTest():
            self.skipTest("only this part")
        self.test_missing_collective()

    def test_child_process(self):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        print(child.pid)
        self.strike(sigkill, "all")

    def test_process_id(self):
        print(os.getpid())


class Trio(FSDPTest):
    world_size = 3

    def test_missing_collective(self):
        total()
        if self.rank != 1:
            total()

    def test_group_that_one_member_skips(self):
        if self.rank != 1:
            dist.new_group([0, 1])
        total()

    def test_group_with_a_late_member(self):
        time.sleep(3 * (self.rank == 1))
        dist.new_group([0, 1])
        total()

    def test_mismatched_collective(self):
        total()
        if self.rank == 1:
            dist.broadcast(torch.ones(4), 0)
        else:
            total()


class Threads(EitherBase, FSDPTestMultiThread):
    @grid(fault=(exception, system_exit, segfault, endless_loop, default_dtype, grad_mode), on=("one", "all"))
    def test_fault(self, fault, on):
        self.strike(fault, on)
        total()

    def test_long_loop_of_collectives(self):
        deadline = torch.tensor([time.monotonic() + 3], dtype=torch.float64)
        now = deadline - 3
        while now < deadline:
            now.fill_(time.monotonic())
            dist.broadcast(deadline, 0)
            dist.broadcast(now, 0)
