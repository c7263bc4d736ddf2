"""Adapters whose hooks make `sim` stand in for a vendor's machine with one device."""

from fsdp_conformance import FSDP2Adapter
from fsdp_conformance.adapters.bundled.reference import ReferenceAdapter
from fsdp_conformance.devices.builtin import SimHooks


class OneDevice(SimHooks):
    gloo_needs_host_copies = True

    def count(self):
        return 1

    def name(self):
        return "Acme 1"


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
