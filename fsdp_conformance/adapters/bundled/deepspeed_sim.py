"""Introduces `sim` to DeepSpeed, as a chip vendor would. Importing this module imports DeepSpeed."""

import torch
from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

from fsdp_conformance import sim


class SimAccelerator(CUDA_Accelerator):
    """`torch.cuda` is redirected, which leaves only the names to change."""

    def __init__(self) -> None:
        super().__init__()
        self._name, self._communication_backend_name = sim.DEVICE_TYPE, sim.BACKEND

    def device_name(self, device_index: int | None = None) -> str:
        return sim.DEVICE_TYPE if device_index is None else f"{sim.DEVICE_TYPE}:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == sim.DEVICE_TYPE

    def is_triton_supported(self) -> bool:
        return False
