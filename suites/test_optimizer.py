"""Optimizers over shards."""

import torch
from torch import nn

from fsdp_conformance import (
    ADAFACTOR,
    ADAMW,
    MOMENTUM_SGD,
    PLAIN_SGD,
    Checkpoint,
    Drive,
    Feature,
    Format,
    FSDPTest,
    check_optimizer_state,
    conforms,
    grid,
    needs_features,
    recipe,
)
from fsdp_conformance.models import MLP, Buffered, Stack

SGD, AdamW = torch.optim.SGD, torch.optim.AdamW
OPTIMIZERS = {
    "sgd": PLAIN_SGD,
    "nesterov": recipe(SGD, lr=0.02, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=False),
    "sgd_foreach": recipe(SGD, lr=0.02, momentum=0.9, dampening=0.5, foreach=True),
    "adamw": recipe(AdamW, lr=0.01, eps=1e-2, foreach=False),
    "adamw_foreach": recipe(AdamW, lr=0.01, eps=1e-2, amsgrad=True, foreach=True),
}
STATEFUL = {"sgd": MOMENTUM_SGD, "adamw": ADAMW}


def grouped(named: list[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
    """Weights decay, and biases learn faster."""
    weights = [p for name, p in named if name.endswith("weight")]
    biases = [p for name, p in named if name.endswith("bias")]
    return SGD(
        [{"params": weights, "weight_decay": 0.2}, {"params": biases, "lr": 0.06}], lr=0.02, momentum=0.5
    )


class Orthogonalizing(torch.optim.Optimizer):
    """Muon's kind of update, in the weights' own dtype. Like Muon, it steps along all else as it is."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter in self.param_groups[0]["params"]:
            update = parameter.grad
            if update.dim() == 2:
                update = update / update.norm()
                update = 1.5 * update - 0.5 * update @ update.T @ update
            parameter.sub_(update, alpha=self.param_groups[0]["lr"])


WHOLE_MATRICES = {"muon": recipe(Orthogonalizing), "adafactor": ADAFACTOR}


class TestOptimizer(FSDPTest):
    world_size = 3

    @grid(optimizer=OPTIMIZERS)
    @conforms("optimizer.plain")
    def test_updates(self, optimizer: str) -> None:
        self.start(MLP, optimizer=OPTIMIZERS[optimizer]).train(3)

    @grid(optimizer=("adamw", "adamw_foreach"), world_size=(4,))
    @conforms("optimizer.plain")
    def test_updates_with_empty_shards(self, optimizer: str) -> None:
        self.start(lambda: Stack((5, 2, 3, 1)), optimizer=OPTIMIZERS[optimizer]).train(2)

    @grid(optimizer=STATEFUL, world_size=(2,))
    @conforms("optimizer.scheduler")
    def test_scheduler(self, optimizer: str) -> None:
        trial = self.start(MLP, optimizer=STATEFUL[optimizer])
        factors = (0.25, 1.0, 0.0, 0.5, 0.5)
        schedulers = [
            torch.optim.lr_scheduler.LambdaLR(each, factors.__getitem__) for each in trial.optimizers
        ]
        for _ in range(4):
            trial.train(1)
            for scheduler in schedulers:
                scheduler.step()

    def read_everything(self, drive: Drive, *, gradients: bool) -> None:
        drive.state()
        if gradients and Feature.FULL_GRADS in self.adapter.features:
            drive.gradients()

    @conforms("optimizer.reading")
    def test_reading_changes_nothing(self) -> None:
        quiet, watched = self.drive(Buffered, optimizer=ADAMW), self.drive(Buffered, optimizer=ADAMW)
        quiet.train(2, syncs=(True, True))
        for _ in range(2):
            self.read_everything(watched, gradients=False)
            for last in (False, True):
                watched.accumulate(last=last)
                self.read_everything(watched, gradients=True)
            watched.step()
        self.compare.identical("watched run's", watched.state(), quiet.state())

    @grid(steps_before=(0, 1))
    @conforms("optimizer.state")
    def test_reading_optimizer_state_changes_nothing(self, steps_before: int) -> None:
        trial = self.start(MLP, optimizer=ADAMW)
        trial.train(steps_before)
        Checkpoint.of(trial, Format.FULL_WITH_OPTIMIZER)
        trial.train(2)

    @grid(world_size=(1, 3))
    @conforms("optimizer.groups")
    def test_groups_by_name(self) -> None:
        self.start(MLP, optimizer=grouped).train(3)

    @conforms("optimizer.groups")
    def test_parameter_in_no_group(self) -> None:
        """Gradients go unread: an engine need not reduce one that no optimizer will use."""
        trial = self.start(
            MLP, optimizer=lambda named: grouped([n for n in named if not n[0].endswith("head.bias")])
        )
        for _ in range(2):
            trial.accumulate()
            trial.step()
        trial.check_weights()

    @needs_features(Feature.REFREEZE)
    @conforms("optimizer.groups")
    def test_group_added_for_a_unit_that_thaws(self) -> None:
        later: dict[torch.optim.Optimizer, list[nn.Parameter]] = {}

        def of_trainable(named: list[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
            optimizer = MOMENTUM_SGD([pair for pair in named if "blocks.1." not in pair[0]])
            later[optimizer] = [parameter for name, parameter in named if "blocks.1." in name]
            return optimizer

        trial = self.start(MLP, optimizer=of_trainable, frozen=("blocks.1",))
        trial.train(1)
        trial.set_requires_grad("blocks.1", True)
        for optimizer, parameters in later.items():
            optimizer.add_param_group({"params": parameters, "lr": 0.06})
        trial.train(2)

    @grid(grad=(False, True), reshard=(True, False), world_size=(2,))
    @conforms("optimizer.after-forward")
    def test_built_after_a_forward(self, grad: bool, reshard: bool, trigger: bool) -> None:
        def forward(module: nn.Module) -> None:
            with torch.set_grad_enabled(grad):
                module(torch.ones(2, 7, device=self.device))

        self.start(MLP, reshard_after_forward=reshard, after_wrap=forward if trigger else None).train(2)

    @grid(optimizer=STATEFUL, world_size=(1, 3))
    @conforms("optimizer.state")
    def test_state_is_saved_and_loaded(self, optimizer: str) -> None:
        original = self.start(MLP, optimizer=STATEFUL[optimizer])
        original.train(2)
        check_optimizer_state(original)
        resumed = self.start(MLP, optimizer=STATEFUL[optimizer], variant=1)
        Checkpoint.of(original, Format.FULL_WITH_OPTIMIZER).restore(resumed)
        original.train(2)
        resumed.train(2)
        self.compare.identical("resumed run's", resumed.state(), original.state())

    @needs_features(Feature.PARAM_GROUPS)
    @conforms("optimizer.state")
    def test_state_keeps_groups_and_their_settings(self) -> None:
        original, resumed = self.start(MLP, optimizer=grouped), self.start(MLP, optimizer=grouped, variant=1)
        for optimizer in original.optimizers:
            optimizer.param_groups[1]["lr"] = 0.01
        original.train(1)
        Checkpoint.of(original, Format.FULL_WITH_OPTIMIZER).restore(resumed)
        resumed.train(2)

    @grid(format=(Format.FULL_WITH_OPTIMIZER, Format.SHARDED))
    @needs_features(Feature.PARAM_GROUPS)
    @conforms("optimizer.state")
    def test_state_keeps_an_empty_group(self, format: Format) -> None:
        """Trainers make one for the biases, also where the model has none."""
        original, resumed = (
            self.start(lambda: Stack(bias=False), optimizer=grouped, variant=variant) for variant in range(2)
        )
        original.train(1)
        Checkpoint.of(original, format).restore(resumed)
        resumed.train(2)

    @grid(world_size=(4,))
    @conforms("optimizer.state")
    def test_state_is_resharded(self) -> None:
        source = self.start(MLP, optimizer=ADAMW)
        source.train(2)
        target = self.start(MLP, optimizer=ADAMW, variant=1, replicas=2)
        Checkpoint.of(source, Format.FULL_WITH_OPTIMIZER).restore(target)
        target.train(2)

    @grid(optimizer=WHOLE_MATRICES, world_size=(2, 3))
    @conforms("optimizer.whole-matrices")
    def test_whole_matrices(self, optimizer: str) -> None:
        self.start(lambda: MLP(depth=1), optimizer=WHOLE_MATRICES[optimizer]).train(2)
