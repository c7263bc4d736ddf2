"""Paths through the model that change between steps or ranks, and passes that do not finish."""

import torch
from torch import Tensor, nn

from fsdp_conformance import PLAIN_SGD, FSDPTest, PerRank, Precision, conforms, grid
from fsdp_conformance.models import MLP, Block, Experts

EXPERT_SIZES = {"equal": (13, 13), "unequal": (13, 17)}


class Planted(Exception):
    """Stands for running out of memory."""


class Brittle(Block):
    def forward(self, x: Tensor, fail_in: str = "") -> Tensor:
        def interrupt(_: object) -> None:
            raise Planted

        hidden = self.up(x).tanh()
        if fail_in == "forward":
            interrupt(hidden)
        if fail_in == "backward":
            hidden.register_hook(interrupt)
        return x + self.down(hidden)


class WithBrittleUnit(MLP):
    #: Not an argument, which would reach the oracle too: its exception would pass for the implementation's.
    fail_in = ""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Brittle(), Block()])

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        first, brittle, last = self.blocks
        return self.head(last(brittle(first(self.stem(x)), self.fail_in)))


class TestUnused(FSDPTest):
    @grid(route=("12", "02", "01"), world_size=(3,))
    @conforms("control_flow.unused")
    def test_unit_never_used(self, route: str) -> None:
        self.start(MLP, optimizer=PLAIN_SGD).train(3, route=[int(index) for index in route])

    @grid(reshard=(True, False))
    @conforms("control_flow.unused")
    def test_unit_used_in_some_steps(self, reshard: bool) -> None:
        trial = self.start(MLP, optimizer=PLAIN_SGD, reshard_after_forward=reshard)
        for route in ((0, 1, 2), (0, 2), (0, 1, 2), (1,), (0, 1, 2)):
            trial.accumulate(route=route)
            trial.step()
        trial.check_weights()

    @grid(world_size=(1, 2))
    @conforms("control_flow.unused")
    def test_roots_own_parameters_unused_in_a_step(self) -> None:
        trial = self.start(MLP, units=("stem", "head"), optimizer=PLAIN_SGD)
        trial.accumulate(route=())
        trial.step()
        trial.train(2)

    @grid(sizes=EXPERT_SIZES, world_size=(3,))
    @conforms("control_flow.unused")
    def test_parameters_used_in_some_steps(self, sizes: str) -> None:
        trial = self.start(lambda: Experts(EXPERT_SIZES[sizes]), optimizer=PLAIN_SGD)
        for expert in (0, 1, 1, 0):
            trial.train(1, expert=expert)

    @grid(unused=("unit", "parameters"))
    @conforms("control_flow.unused-none")
    def test_momentum_leaves_the_unused_alone(self, unused: str) -> None:
        trial = self.start(MLP if unused == "unit" else Experts)
        trial.train(1)
        trial.rebase()
        trial.train(1, **({"route": (0, 2)} if unused == "unit" else {"expert": 1}))  # type: ignore[arg-type]

    @grid(reshard=(True, False))
    @conforms("control_flow.order")
    def test_order_changes(self, reshard: bool) -> None:
        trial = self.start(MLP, reshard_after_forward=reshard)
        for route in ((0, 1, 2), (0, 1, 2), (2, 1, 0), (1, 2, 0), (1, 0, 1, 2), (0, 1, 2)):
            trial.accumulate(route=route)
            trial.step()
        trial.check_weights()


class TestDivergentRanks(FSDPTest):
    def train_experts(self, sizes: str, units: tuple[str, ...], trigger: bool) -> None:
        trial = self.start(lambda: Experts(EXPERT_SIZES[sizes]), units=units, optimizer=PLAIN_SGD)
        trial.train(2, expert=PerRank(lambda rank: rank if trigger else 0))

    @grid(sizes=EXPERT_SIZES)
    @conforms("control_flow.divergent-parameters")
    def test_different_parameters_of_one_unit(self, sizes: str, trigger: bool) -> None:
        self.train_experts(sizes, ("mixture",), trigger)

    @grid(sizes=EXPERT_SIZES)
    @conforms("control_flow.divergent-units")
    def test_different_units(self, sizes: str, trigger: bool) -> None:
        self.train_experts(sizes, ("mixture.experts.0", "mixture.experts.1"), trigger)

    @conforms("control_flow.divergent-units")
    def test_one_rank_skips_a_unit(self, trigger: bool) -> None:
        route = PerRank(lambda rank: (0,) if trigger and rank == 1 else (0, 1))
        self.start(lambda: MLP(depth=2), optimizer=PLAIN_SGD).train(2, route=route)


class TestUnfinishedPasses(FSDPTest):
    @grid(grad=(False, True), reshard=(True, False))
    @conforms("control_flow.evaluation")
    def test_evaluation_between_steps(self, grad: bool, reshard: bool) -> None:
        trial = self.start(MLP, reshard_after_forward=reshard)
        for _ in range(3):
            trial.evaluate(grad=grad)
            trial.accumulate()
            trial.step()
        trial.check_weights()

    @grid(before=("backward", "next_microbatch", "step"), reshard=(True, False))
    @conforms("control_flow.evaluation")
    def test_evaluation_inside_a_step(self, before: str, reshard: bool) -> None:
        trial = self.start(MLP, reshard_after_forward=reshard)
        for _ in range(2):
            forward = trial.forward()
            if before == "backward":
                trial.evaluate()
            trial.backward(forward, last=False)
            if before == "next_microbatch":
                trial.evaluate()
            trial.accumulate()
            if before == "step":
                trial.evaluate()
            trial.step()
        trial.check_weights()

    @conforms("control_flow.evaluation")
    def test_evaluation_leaves_cleared_gradients_alone(self) -> None:
        """As when one of two optimizers has stepped. With zeros in their place, momentum would move them."""
        drive = self.drive(MLP)
        drive.accumulate()
        cleared = [p for group in drive.sharded.optimizer.param_groups for p in group["params"]][::2]
        for parameter in cleared:
            parameter.grad = None
        drive.evaluate()
        self.assertEqual(
            sum(parameter.grad is not None for parameter in cleared), 0, "gradients that came back"
        )

    @grid(reshard=(True, False))
    @conforms("control_flow.evaluation")
    def test_forward_that_outlives_the_step(self, reshard: bool) -> None:
        """What it kept for a backward that never comes is stale once the optimizer has stepped."""
        trial = self.start(MLP, reshard_after_forward=reshard)
        for _ in range(2):
            trial.accumulate()
            trial.evaluate(grad=True)
            trial.step()
        trial.check_weights()

    @conforms("control_flow.evaluation")
    def test_evaluation_in_mixed_precision(self) -> None:
        trial = self.start(MLP, precision=Precision(torch.bfloat16))
        for _ in range(2):
            trial.evaluate(route=(0, 2))
            trial.train(1)

    @conforms("control_flow.evaluation")
    def test_forward_without_backward_in_mixed_precision(self) -> None:
        trial = self.start(MLP, precision=Precision(torch.bfloat16))
        trial.evaluate(grad=True)
        trial.train(2)

    @grid(world_size=(1, 2))
    @conforms("control_flow.evaluation")
    def test_forward_without_backward_through_a_frozen_unit(self) -> None:
        trial = self.start(MLP, frozen=("blocks.1",))
        trial.evaluate(grad=True)
        trial.train(2)

    def carry_on_after(self, fail_in: str) -> None:
        trial = self.start(WithBrittleUnit)
        trial.train(1)
        if fail_in:
            self.context.spent = True
            trial.model.fail_in = fail_in
            with self.assertRaises(Planted):
                trial.accumulate()
            trial.model.fail_in = ""
            trial.sharded.recover()
            trial.zero_grad()
        trial.train(2)

    @grid(fail_in=("forward", "backward"))
    @conforms("control_flow.exceptions")
    def test_training_goes_on_after_an_exception(self, fail_in: str) -> None:
        self.carry_on_after(fail_in)

    @grid(fail_in=("forward", "backward"))
    @conforms("control_flow.after-exception")
    def test_no_wrong_step_after_an_exception(self, fail_in: str, trigger: bool) -> None:
        self.carry_on_after(fail_in if trigger else "")
