"""Each way of PyTorch's state-dict helpers, for each thing that real models and optimizers have."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import Shard

from fsdp_conformance import (
    Drive,
    FSDPTest,
    FullyShard,
    Mismatch,
    conforms,
    for_pytorchs_engines,
    grid,
    helper_options,
)
from fsdp_conformance.models import MLP, Block, Buffered, Scaled, Stack, TensorParallel, TiedLM

Optimizers = list[torch.optim.Optimizer]
adam = partial(torch.optim.Adam, lr=0.02, eps=0.25)

BY_COLUMNS = FullyShard({"shard_placement_fn": lambda parameter: Shard(parameter.dim() - 1)})
WAYS = ("sharded", "offloaded", "flat", "full", "broadcast")


@dataclass(frozen=True)
class Run:
    model: Callable[[], Any] = MLP
    optimizers: Callable[[nn.Module], Optimizers] = lambda model: [adam(model.parameters())]
    frozen: tuple[str, ...] = ()
    #: The frozen parameters stay out of the checkpoint.
    trained_only: bool = False
    #: The frozen parameters are not sharded.
    ignored: bool = False
    setup: Mapping[str, Any] = field(default_factory=dict)
    world_size: int = 2


class StrictAdam(torch.optim.Adam):
    """Its rate has to stay a tensor, as that of optimizers with compiled steps does."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if not all(isinstance(group["lr"], Tensor) for group in self.param_groups):
            raise Mismatch("the learning rate is no longer a tensor")
        super().step()


class Blockwise(torch.optim.Optimizer):
    """Its state goes by the numbers of blocks, as Shampoo's does."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter in self.param_groups[0]["params"]:
            sums = self.state[parameter].setdefault("blocks", {}).setdefault(0, torch.zeros_like(parameter))
            parameter.sub_(sums.add_(parameter.grad), alpha=self.param_groups[0]["lr"])


def with_an_alias() -> MLP:
    model = MLP(depth=2)
    model.encoder = model.stem
    return model


def with_block(make: Callable[[], nn.Module]) -> MLP:
    model = MLP(depth=2)
    model.blocks[1] = make()
    return model


def checkpointed() -> nn.Module:
    return checkpoint_wrapper(Block())


def by_rank(model: nn.Module) -> Optimizers:
    """As with Muon for matrices and Adam for the rest."""
    matrices, others = ([p for p in model.parameters() if p.dim() == rank] for rank in (2, 1))
    return [torch.optim.SGD(matrices, 0.1, 0.5), adam(others)]


def in_groups(model: Any) -> Optimizers:
    """In another order than the model's, and one has keys of its own."""
    last: dict[str, Any] = {
        "params": list(model.head.parameters()),
        "lr": 0.05,
        "betas": (0.5, 0.75),
        "name": "head",
    }
    return [adam([last, {"params": [*model.blocks.parameters(), *model.stem.parameters()]}])]


def after_an_empty_group(model: nn.Module) -> Optimizers:
    groups: list[dict[str, Any]] = [{"params": []}, {"params": list(model.parameters())}]
    return [adam(groups)]


RUNS = {
    "two_optimizers": Run(optimizers=by_rank),
    "groups": Run(optimizers=in_groups),
    "named_parameters": Run(optimizers=lambda model: [adam(model.named_parameters())]),
    "some_parameters": Run(optimizers=lambda model: [adam(model.get_submodule("blocks").parameters())]),
    "tensor_rate": Run(optimizers=lambda model: [adam(model.parameters(), lr=torch.tensor(0.02))]),
    "no_state": Run(optimizers=lambda model: [torch.optim.SGD(model.parameters(), 0.1)]),
    "scalar_state": Run(optimizers=lambda model: [torch.optim.NAdam(model.parameters(), 0.02, eps=0.25)]),
    "buffers": Run(Buffered),
    "extra_state": Run(partial(with_block, Scaled)),
    "checkpointed_extra_state": Run(partial(with_block, lambda: checkpoint_wrapper(Scaled()))),
    "fewer_rows_than_ranks": Run(partial(Stack, (3, 1, 2))),
    "frozen": Run(frozen=("stem", "blocks.1.up")),
    "ignored": Run(frozen=("stem", "blocks.1"), ignored=True),
    "trained_only": Run(partial(with_block, checkpointed), frozen=("blocks.1",), trained_only=True),
    "trained_only_tied": Run(TiedLM, frozen=("embedding",), trained_only=True),
}


#: The helpers read the shards' meshes, placements, devices and dtypes, so each of these is another path.
SETUPS = {
    "one_rank": Run(Buffered, world_size=1),
    "hybrid": Run(setup={"replicas": 2}, world_size=4),
    "tensor_parallel": Run(partial(TensorParallel, 1), setup={"tensor_parallel": 2}, world_size=4),
    "columns": Run(partial(Stack, (4, 6, 2)), setup={"through": BY_COLUMNS}),
    "offload": Run(setup={"offload": True}),
    "bfloat16": Run(Buffered, setup={"cast": torch.bfloat16}),
    "tied": Run(TiedLM),
    "module_with_two_names": Run(with_an_alias),
    "empty_group": Run(optimizers=after_an_empty_group),
    "numbered_state": Run(optimizers=lambda model: [Blockwise(model.parameters())]),
    "strict_rate": Run(optimizers=lambda model: [StrictAdam(model.parameters(), torch.tensor(0.02))]),
}


def step(drive: Drive, optimizers: Optimizers) -> None:
    drive.accumulate()
    for optimizer in optimizers:
        optimizer.step()
    drive.zero_grad()


class TestResuming(FSDPTest):
    def sharded(self, run: Run) -> Drive:
        ignored: set[nn.Parameter] = set()
        return self.drive(
            run.model,
            **{"through": FullyShard({"ignored_params": ignored} if run.ignored else {}), **run.setup},
            frozen=run.frozen,
            prepare=lambda model: ignored.update(p for p in model.parameters() if not p.requires_grad),
        )

    def resume(self, run: Run, way: str, at_once: bool = False) -> None:
        source, target = self.sharded(run), self.sharded(run)
        savers, loaders = run.optimizers(source.model), run.optimizers(target.model)
        saving, loading = helper_options(way, strict=not run.trained_only)
        saving.ignore_frozen_params = run.trained_only
        step(source, savers)
        weights, state = copy.deepcopy(get_state_dict(source.model, savers, options=saving))
        if at_once:
            set_state_dict(
                target.model, loaders, model_state_dict=weights, optim_state_dict=state, options=loading
            )
        else:
            set_model_state_dict(target.model, weights, options=loading)
            set_optimizer_state_dict(target.model, loaders, state, options=loading)
        target.clock = source.clock
        step(source, savers)
        step(target, loaders)
        self.compare.identical("resumed run's", target.state(), source.state())

    @grid(run=RUNS)
    @conforms("resuming.helpers")
    def test_from_shards(self, run: str) -> None:
        self.resume(RUNS[run], "sharded")

    @grid(run=RUNS, way=WAYS[1:])
    @conforms("resuming.helpers")
    @for_pytorchs_engines()
    def test_with_options(self, run: str, way: str) -> None:
        self.resume(RUNS[run], way)

    @grid([{"setup": name, "world_size": run.world_size} for name, run in SETUPS.items()], way=WAYS)
    @conforms("resuming.helpers")
    @for_pytorchs_engines()
    def test_in(self, setup: str, way: str) -> None:
        self.resume(SETUPS[setup], way)

    @grid(way=WAYS[1:])
    @conforms("resuming.helpers")
    @for_pytorchs_engines()
    def test_in_one_call(self, way: str) -> None:
        self.resume(Run(), way, at_once=True)
