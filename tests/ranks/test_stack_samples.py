"""Looking at a running thread must not keep its objects alive."""

import sys
import threading
import weakref

from fsdp_conformance.ranks.worker.stacks import sample_stacks


class Held:
    pass


def test_a_stack_has_its_outermost_frame_first():
    names = [frame.name for frame in sample_stacks()[threading.get_ident()]]
    assert names[-3:-1] == ["test_a_stack_has_its_outermost_frame_first", "sample_stacks"]


def test_a_local_dies_with_its_function_while_it_is_sampled():
    def make():
        local = Held()
        for _ in range(2000):
            pass
        return weakref.ref(local)

    def sample():
        for _ in range(3000):
            sample_stacks()

    sampler, interval, survivors = threading.Thread(target=sample), sys.getswitchinterval(), 0
    sys.setswitchinterval(1e-6)
    try:
        sampler.start()
        while sampler.is_alive():
            survivors += make()() is not None
    finally:
        sys.setswitchinterval(interval)
    assert survivors == 0
