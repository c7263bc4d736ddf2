"""Keeps the engine's own operators out of what records or transforms the model's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from .annotations import unchecked


@contextmanager
def outside_the_model() -> Iterator[None]:
    """To `torch.func` the parameters are constants. Selective checkpointing wants the same operators in a
    recomputation as the first time, when other gathers were due.
    """
    with torch._C._DisableFuncTorch(), unchecked(), ExitStack() as popped:
        while type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint":
            popped.enter_context(_pop_mode_temporarily())
        yield
