"""PyTorch's process-wide switches, which reach the tensors that an engine makes for itself too."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_conformance import (
    FSDPTest,
    Wrapper,
    conforms,
    for_pytorchs_engines,
    grid,
    in_every_setup,
)
from fsdp_conformance.models import MLP, Buffered, Stack


@contextmanager
def switched(setter: Callable[[Any], object], value: object, usual: object) -> Iterator[None]:
    setter(value)
    try:
        yield
    finally:
        setter(usual)


class Passing(TorchDispatchMode):
    """As those are that count operations or memory."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented if DTensor in types else operator(*args, **kwargs or {})


#: name -> the switch, given the device
SWITCHES: dict[str, Callable[[torch.device], AbstractContextManager[object]]] = {
    # It also fills uninitialised memory with NaN.
    "deterministic": lambda _: switched(torch.use_deterministic_algorithms, True, False),
    "default_dtype": lambda _: switched(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "default_device": lambda device: device,
    "dispatch_mode": lambda _: Passing(),
    "anomaly_detection": lambda _: torch.autograd.set_detect_anomaly(True),
}


def with_fixed_inputs() -> MLP:
    model = MLP(depth=2)
    model.inputs = lambda generator: torch.randn(6, 7, generator=generator, device="cpu", dtype=torch.float32)
    return model


class TestSwitches(FSDPTest):
    world_size = 3

    @grid(switch=SWITCHES)
    @conforms("switches.same-result")
    @in_every_setup()
    def test_from_sharding_on(self, switch: str) -> None:
        usual = self.drive(with_fixed_inputs)
        usual.train(2)
        with ExitStack() as stack:
            turn_on = SWITCHES[switch]
            drive = self.drive(with_fixed_inputs, prepare=lambda _: stack.enter_context(turn_on(self.device)))
            drive.train(2)
        self.compare.identical("with the switch on, the weight", drive.state(), usual.state())

    @conforms("switches.same-result")
    def test_sharded_without_gradients(self) -> None:
        with torch.no_grad():
            trial = self.start(MLP)
        trial.train(2)

    @grid(name=("FSDP_SKIP_WRITEBACK_CHECK", "FSDP_USE_UNSAFE_SETATTR"), orig=(False, True))
    @conforms("switches.same-result")
    @for_pytorchs_engines()
    def test_fsdp1_shortcut(self, name: str, orig: bool) -> None:
        with mock.patch.dict(os.environ, {name: "1"}):
            self.start(Buffered, through=Wrapper({"use_orig_params": orig})).train(2)

    @grid(model=(Buffered, Stack), orig=(False, True), units_cast=(False, True))
    @conforms("wrapper_options.precision")
    @for_pytorchs_engines()
    def test_fsdp1_evaluates_in_full_precision(self, model: Any, orig: bool, units_cast: bool) -> None:
        policy = self.api.MixedPrecision(torch.bfloat16, cast_forward_inputs=units_cast)
        with mock.patch.dict(os.environ, FSDP_USE_FULL_PREC_IN_EVAL="1"):
            drive = self.drive(model, through=Wrapper({"use_orig_params": orig, "mixed_precision": policy}))
        full = self.drive(model, through=Wrapper())
        for _ in range(2):
            drive.train(1)
            full.sharded.load_full_state(drive.state())
            full.clock = drive.clock
            self.compare.identical("evaluation's", *({"output": d.evaluate().output} for d in (drive, full)))
