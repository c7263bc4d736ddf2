"""Tells Lightning about ranks that are already running. Importing this module imports Lightning."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins.environments import TorchElasticEnvironment


class OneRankPerNode(TorchElasticEnvironment):
    """Lightning picks a device by local rank, which would not do for ranks that share one."""

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.global_rank()


class AnyAccelerator(Accelerator):
    """A device type that Lightning does not know. The rank has already made its device current."""

    def setup_device(self, device: torch.device) -> None:
        pass

    def teardown(self) -> None:
        pass

    @staticmethod
    def parse_devices(devices: Any) -> Any:
        return devices

    @staticmethod
    def get_parallel_devices(devices: Any) -> Any:
        return devices

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "any"


def hardware(device: torch.device, *, redirect_cuda: bool) -> dict[str, Any]:
    """The keywords of `Trainer` and `Fabric` that put this rank on `device`."""
    chosen: dict[str, Any]
    if device.type == "cpu":
        chosen = {"accelerator": "cpu", "devices": 1}
    elif device.type == "cuda" or (device.type == "sim" and redirect_cuda):
        chosen = {"accelerator": "cuda", "devices": [device.index]}
    else:
        chosen = {"accelerator": AnyAccelerator(), "devices": [device]}
    return chosen | {"num_nodes": dist.get_world_size(), "plugins": [OneRankPerNode()]}
