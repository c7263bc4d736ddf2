"""Makes code that is written for CUDA alone run on the device, and take the branches that it takes on CUDA.

Requests for CUDA are translated on their way in, and answers on their way out. PyTorch and the harness must
address the real device, so they alone get the true answers: see `translation.is_told_the_truth`.
"""

import functools
import importlib

import torch

from fsdp_conformance.sim.cuda_redirect import (
    attention,
    autocast,
    devices,
    distributed,
    kernel_libraries,
    memory,
    refusals,
    runtime,
    tensors,
)
from fsdp_conformance.sim.cuda_redirect.translation import translate_arguments_of

__all__ = ["apply", "translate_arguments_of"]


@functools.cache
def apply() -> None:
    # These inspect torch's functions, or build tables of devices, and would find the stand-ins.
    for name in ("torch._dynamo", "torch.utils._device", "torch.distributed.fsdp"):
        importlib.import_module(name)
    # So does this, which remembers the functions that `with torch.device(...)` applies to.
    torch.utils._device._device_constructors()
    for part in (devices, runtime, memory, refusals, tensors, autocast, distributed, attention):
        part.redirect()
    kernel_libraries.redirect()
