"""Training loops that are not one forward, one backward and one step."""

from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance import PLAIN_SGD, FSDPTest, FullyShard, Model, Precision, Wrapper, conforms, grid
from fsdp_conformance.models import MLP

APIS = {"fsdp2": FullyShard(), "fsdp1": Wrapper()}


def step_now(parameter: nn.Parameter) -> None:
    torch.optim.SGD([parameter], lr=2.0**-4).step()
    parameter.grad = None


def in_one_autocast(model: Any, x: Tensor) -> None:
    with torch.autocast(x.device.type, torch.bfloat16):
        Model.loss([model(x), model(x.flip(0))], 0.0).backward()


class TestLoops(FSDPTest):
    @grid(
        [{}, {"offload": True}, {"reshard_after_forward": False}, {"precision": Precision(torch.bfloat16)}],
    )
    @conforms("loops.step-in-backward")
    def test_optimizer_steps_during_backward(self, **setup: Any) -> None:
        usual, drive = self.drive(MLP, **setup), self.drive(MLP, **setup)
        usual_parameters, parameters = (d.sharded.optimizer.param_groups[0]["params"] for d in (usual, drive))
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(step_now)
        for _ in range(3):
            usual.accumulate()
            for parameter in usual_parameters:
                step_now(parameter)
            drive.accumulate()
        self.compare.identical("weight", drive.state(), usual.state())

    @conforms("loops.adversarial")
    def test_frozen_in_every_other_step(self) -> None:
        """A discriminator is frozen whole while it passes gradients to the generator."""
        trial = self.start(MLP, optimizer=PLAIN_SGD)
        for _ in range(2):
            trial.set_requires_grad("", False)
            trial.backward(forward := trial.forward(input_grad=True))
            trial.check_input_gradients(forward)
            trial.set_requires_grad("", True)
            trial.train(1)

    @grid(api=APIS)
    @conforms("loops.autocast")
    def test_whole_pass_under_autocast(self, api: str) -> None:
        trial = self.start(MLP, through=APIS[api], precision=Precision())
        for _ in range(2):
            trial.accumulate_by(in_one_autocast)
            trial.step()
        trial.check_weights()
