"""Gives the implementation and both oracles the same random numbers, as a model with dropout needs.

The implementation and the oracle on its device share a seed. The float64 oracle runs on the CPU, whose
generator gives other numbers, so it is handed those that the first oracle drew.
"""

import hashlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_conformance.oracle.batch import Batch
from fsdp_conformance.spec.errors import HarnessError

_aten = torch.ops.aten
#: Their result is the random numbers alone, so that it can stand in for another call's.
_PURE_DRAWS = {
    *(_aten.bernoulli, _aten.bernoulli_, _aten.uniform_, _aten.normal_, _aten.exponential_, _aten.random_),
    *(_aten.rand, _aten.rand_like, _aten.randn, _aten.randn_like, _aten.randint, _aten.randint_like),
    *(_aten.randperm, _aten.multinomial),
}


def unshared_randomness(cause: str) -> HarnessError:
    return HarnessError(
        f"the oracle cannot be given the model's randomness: {cause}. "
        "Wrap the model's factory in `without_randomness`, or draw the numbers in its `inputs`."
    )


def _states(device: torch.device) -> tuple[bytes, ...]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return tuple(state.numpy().tobytes() for state in (torch.get_rng_state(), *own))


@dataclass
class Usage:
    """What one forward did to the generators. Complete once its context has ended."""

    drew: bool = False
    on_device: bool = False
    states_after: tuple[bytes, ...] = ()


@contextmanager
def seeded(batch: Batch, device: torch.device) -> Iterator[Usage]:
    """The device's generator is put back afterwards: sharded initialisation needs it equal on all ranks."""
    module = torch.get_device_module(device)
    outer = None if device.type == "cpu" else module.get_rng_state(device)
    batch.seed_host_generator()
    if outer is not None:
        module.manual_seed(batch.seed)
    usage, before = Usage(), _states(device)
    try:
        yield usage
        usage.states_after = _states(device)
        usage.drew, usage.on_device = usage.states_after != before, usage.states_after[1:] != before[1:]
    finally:
        if outer is not None:
            module.set_rng_state(outer, device)


class DrawRecorder(TorchDispatchMode):
    def __init__(self, device: torch.device, draws: deque[Tensor]) -> None:
        super().__init__()
        self._device, self._draws = device, draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = _states(self._device) if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        if before is not None and before != _states(self._device):
            self._draws.append(_numbers_in(func, result).to("cpu", copy=True))
        return result


class Replayer(TorchDispatchMode):
    """Also serves a backward: a recomputation restores the generator, and so finds its numbers again."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: deque[Tensor] = deque()
        self._by_state: dict[bytes, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        host = torch.device("cpu")
        before = _states(host) if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        if before is None or before == _states(host):
            return result
        own, key = _numbers_in(func, result), hashlib.blake2b(before[0]).digest()
        if self.draws:
            self._by_state[key] = self.draws.popleft()
        if (
            func.overloadpacket not in _PURE_DRAWS
            or key not in self._by_state
            or self._by_state[key].shape != own.shape
        ):
            raise unshared_randomness(f"in float64 on the CPU, {func} draws otherwise than on the device")
        return own.copy_(self._by_state[key])


def _numbers_in(func: Any, result: Any) -> Tensor:
    if func.overloadpacket is _aten.native_dropout:
        return result[1]  # the mask, which the CPU's dropout draws with `bernoulli_`
    if func.overloadpacket not in _PURE_DRAWS:
        raise unshared_randomness(f"{func} draws its numbers inside the kernel")
    return result
