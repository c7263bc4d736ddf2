"""Adapters whose hooks make `sim` stand in for a vendor's machine with one device."""

import fcntl
import os
import time
from dataclasses import replace

import torch.distributed as dist

from fsdp_conformance import FSDP2Adapter
from fsdp_conformance.adapters.bundled.reference import ReferenceAdapter
from fsdp_conformance.devices.builtin import SimHooks
from fsdp_conformance.ranks.worker import preparation


class OneDevice(SimHooks):
    gloo_needs_host_copies = True

    def count(self):
        return 1

    def name(self):
        return "Acme 1"

    def share_device(self, rank):
        self.shared_by = rank


class UnsharableDevice(OneDevice):
    shared_backend = None


class Reference(ReferenceAdapter):
    device_hooks = OneDevice()


class Stock(FSDP2Adapter):
    device_hooks = OneDevice()


class Unsharable(ReferenceAdapter):
    device_hooks = UnsharableDevice()


class Spawning(ReferenceAdapter):
    spawn = True


class ExclusiveDevices(SimHooks):
    """As in exclusive-process mode, a device that one process has opened is closed to all others."""

    def activate(self, index):
        if (os.getpid(), index) not in _opened:
            file = open(f"{os.environ['DEVICE_LOCKS']}/{index}", "w")  # noqa: SIM115 - held until the end
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _opened[os.getpid(), index] = file
        return super().activate(index)


_opened = {}


class OnExclusiveDevices(ReferenceAdapter):
    device_hooks = ExclusiveDevices()

    def preload(self):
        """`sim` is never probed for this, and the fork server has to know: it waits for killed ranks."""
        super().preload()
        describe = preparation._describe
        preparation._describe = lambda *args: replace(describe(*args), is_exclusive=True)


class BrokenBackend(SimHooks):
    """It connects, and then its gathers fail."""

    def __init__(self, failure):
        super().__init__()
        self.failure = failure

    def activate(self, index):
        for name in ("all_gather_into_tensor", "all_gather_single"):
            setattr(dist, name, lambda *args, **kwargs: self.failure())
        return super().activate(index)


class BackendThatRaises(ReferenceAdapter):
    device_hooks = BrokenBackend(lambda: dist.get_backend("no such group"))


class BackendThatHangs(ReferenceAdapter):
    device_hooks = BrokenBackend(lambda: time.sleep(600))


class EngineThatHangs(ReferenceAdapter):
    def shard(self, model, plan, make_optimizer):
        time.sleep(600)


class SlowToConnect(SimHooks):
    def synchronize(self):
        time.sleep(600)


class NeverConnects(ReferenceAdapter):
    device_hooks = SlowToConnect()
