"""Each of FSDP1's ways to save and load, in each set-up and for each thing that real models have."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from fsdp_conformance import (
    ADAMW,
    MOMENTUM_SGD,
    Drive,
    FSDPTest,
    Precision,
    Units,
    Wrapper,
    conforms,
    for_pytorchs_engines,
    grid,
    helper_options,
    state_type,
)
from fsdp_conformance.models import MLP, Block, Buffered, Scaled, Stack, TiedLM

BF16 = torch.bfloat16
#: name -> the kind of state, and the arguments of its configurations
TYPES: dict[str, tuple[str, dict[str, bool]]] = {
    "full": ("Full", {"offload_to_cpu": False}),
    "first_rank": ("Full", {"offload_to_cpu": True, "rank0_only": True}),
    "sharded": ("Sharded", {"offload_to_cpu": False}),
    "offloaded": ("Sharded", {"offload_to_cpu": True}),
}


@dataclass(frozen=True)
class Run:
    model: Callable[[], Any] = Buffered
    setup: Mapping[str, Any] = field(default_factory=dict)
    #: The names of modules that the wrapper ignores.
    ignored: tuple[str, ...] = ()
    strategy: str = ""
    on_a_mesh: bool = False
    world_size: int = 2
    #: Before the checkpoint.
    steps: int = 1


class Shifted(Block):
    """Several buffers in one unit."""

    gain: torch.Tensor
    shift: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.gain, self.shift = nn.Buffer(torch.rand(11) + 0.5), nn.Buffer(torch.rand(11))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x * self.gain + self.shift)


def with_block(make: Callable[[], nn.Module], units: tuple[str, ...] = ("blocks.0", "blocks.1")) -> MLP:
    model = MLP(depth=2)
    model.blocks[1], model.units = make(), list(units)
    return model


def checkpointed() -> nn.Module:
    return checkpoint_wrapper(nn.Sequential(Shifted(), Block()))


def with_a_second_name() -> MLP:
    """The path to it has a child that is called like the wrapper's own attribute."""
    model = MLP(depth=2)
    model.again = nn.ModuleDict({"module": model.blocks[1]})
    return model


RUNS = {
    "one_rank": Run(world_size=1),
    "no_shard": Run(strategy="NO_SHARD"),
    "no_reshard": Run(setup={"reshard_after_forward": False, "precision": Precision(BF16)}),
    "mesh": Run(on_a_mesh=True, world_size=3),
    "hybrid": Run(setup={"replicas": 2}, world_size=4),
    "offload": Run(MLP, {"offload": True}),
    "low_buffers": Run(partial(with_block, Shifted), {"precision": Precision(BF16, buffer=BF16)}),
    "ignored": Run(setup={"frozen": ("stem",)}, ignored=("stem", "blocks.0.0", "gate")),
    "frozen": Run(setup={"frozen": ("blocks.0",)}),
    "tied": Run(TiedLM),
    "unit_with_two_names": Run(with_a_second_name, {"units": ("blocks.0", "blocks.1")}),
    "extra_state": Run(partial(with_block, Scaled)),
    "checkpointed": Run(partial(with_block, checkpointed)),
    "unit_in_a_checkpoint": Run(
        partial(with_block, checkpointed, ("blocks.0", "blocks.1._checkpoint_wrapped_module.0"))
    ),
    "fewer_rows_than_ranks": Run(partial(Stack, (3, 1, 2)), world_size=3),
    "before_any_forward": Run(Stack, {"optimizer": MOMENTUM_SGD}, steps=0),
}


ROWS = [{"run": name, "world_size": run.world_size} for name, run in RUNS.items()]


class TestWrapperResuming(FSDPTest):
    def wrapped(self, run: Run, orig: bool, variant: int = 0) -> Drive:
        ignored: list[nn.Module] = []
        keywords: dict[str, Any] = {"use_orig_params": orig}
        if run.ignored:
            keywords["ignored_modules"] = ignored
        if run.strategy:
            keywords["sharding_strategy"] = self.api.ShardingStrategy[run.strategy]
        if run.on_a_mesh:
            mesh = init_device_mesh(self.device.type, (self.world_size,))
            keywords |= {"process_group": None, "device_mesh": mesh}
        return self.drive(
            run.model,
            through=Wrapper(keywords),
            prepare=lambda model: ignored.extend(map(model.get_submodule, run.ignored)),
            variant=variant,
            **{"optimizer": ADAMW, **run.setup},
        )

    def resume(self, name: str, orig: bool, transfer: Callable[[Any, Any], None]) -> None:
        source, target = (self.wrapped(RUNS[name], orig, variant) for variant in range(2))
        source.train(RUNS[name].steps)
        transfer(source.sharded, target.sharded)
        loaded = target.sharded.optimizer  # As in plain PyTorch, it may share tensors with the source's.
        loaded.load_state_dict(copy.deepcopy(loaded.state_dict()))
        target.clock = source.clock
        source.train(1)
        target.train(1)
        self.compare.identical("resumed run's", target.state(), source.state())

    def set_type(self, module: nn.Module, way: str) -> None:
        kind, options = TYPES[way]
        self.api.FullyShardedDataParallel.set_state_dict_type(module, *state_type(self.api, kind, **options))

    @grid(ROWS, way=TYPES, orig=(False, True))
    @conforms("wrapper_resuming.types")
    def test_by_type(self, run: str, way: str, orig: bool) -> None:
        fsdp = self.api.FullyShardedDataParallel

        def transfer(source: Any, target: Any) -> None:
            self.set_type(source.module, way)
            weights = source.module.state_dict()
            state = fsdp.optim_state_dict(source.module, source.optimizer)
            self.set_type(target.module, way)
            target.module.load_state_dict(self.exchange(weights)[0] if way == "first_rank" else weights)
            fsdp.optim_state_dict_to_load(target.module, target.optimizer, state, load_directly=True)

        self.resume(run, orig, transfer)

    @grid(ROWS, way=("sharded", "full", "broadcast"), orig=(False, True))
    @conforms("wrapper_resuming.types")
    @for_pytorchs_engines()
    def test_by_helpers(self, run: str, way: str, orig: bool) -> None:
        saving, loading = helper_options(way)

        def transfer(source: Any, target: Any) -> None:
            weights, state = helpers.get_state_dict(source.module, source.optimizer, options=saving)
            helpers.set_model_state_dict(target.module, weights, options=loading)
            helpers.set_optimizer_state_dict(target.module, target.optimizer, state, options=loading)

        self.resume(run, orig, transfer)

    @grid(run=("no_reshard", "ignored", "unit_in_a_checkpoint"), way=("full", "sharded"))
    @conforms("wrapper_resuming.keys")
    def test_under_a_prefix(self, run: str, way: str) -> None:
        drive = self.wrapped(RUNS[run], orig=True)
        drive.train(1)
        self.set_type(drive.sharded.module, way)
        found: Any = drive.sharded.module.state_dict(destination={"model.epoch": 1}, prefix="model.")
        due = RUNS[run].model().state_dict(destination={"model.epoch": 1}, prefix="model.")
        layouts = [
            {key: (tuple(t.size()), t.dtype) if key != "model.epoch" else t for key, t in state.items()}
            for state in (found, due)
        ]
        self.assertEqual(*layouts)

    @grid(way=("full", "sharded"), orig=(False, True))
    @conforms("wrapper_resuming.keys")
    def test_older_checkpoint_without_strictness(self, way: str, orig: bool) -> None:
        """The model has gained parameters and a buffer since, and lost a parameter."""
        source, trial = (
            self.start(Buffered, through=Wrapper({"use_orig_params": orig}), variant=n) for n in range(2)
        )
        lacking = ["blocks.1.up.bias", "gate.gain", "head.bias", "head.weight"]
        due = source.state() | {key: trial.origin[key] for key in lacking}
        self.set_type(source.sharded.module, way)
        self.set_type(trial.sharded.module, way)
        saved = {key: t for key, t in source.sharded.module.state_dict().items() if key not in lacking}
        with trial.loading(due):
            result = trial.sharded.module.load_state_dict(saved | {"gone": torch.ones(1)}, strict=False)
        self.assertEqual([sorted(result.missing_keys), result.unexpected_keys], [lacking, ["gone"]])
        trial.train(1)

    @conforms("wrapper_resuming.keys")
    def test_policy_meets_a_unit_with_two_names(self) -> None:
        self.start(with_a_second_name, through=Wrapper({"use_orig_params": True})).train(1)

    @grid(orig=(False, True))
    @conforms("wrapper_resuming.keys")
    def test_state_of_an_inner_wrapper(self, orig: bool) -> None:
        trial = self.start(Buffered, through=Wrapper({"use_orig_params": orig}))
        trial.train(1)
        found = trial.model.blocks[0].state_dict(prefix="blocks.0.")
        due = {key: t for key, t in trial.state().items() if key.startswith("blocks.0.")}
        self.compare.identical("the unit's", found, due)
        trial.train(1)

    @grid(way=("full", "sharded"), orig=(False, True))
    @conforms("wrapper_resuming.types")
    def test_optimizer_state_is_of_its_moment(self, way: str, orig: bool) -> None:
        """Training goes on while it is written, and its counts of steps must stay those of its averages."""
        drive = self.wrapped(Run(), orig)
        drive.train(1)
        module, optimizer = drive.sharded.module, drive.sharded.optimizer
        self.set_type(module, way)
        state = self.api.FullyShardedDataParallel.optim_state_dict(module, optimizer)["state"]
        drive.train(1)
        self.assertEqual({float(entries["step"]) for entries in state.values()}, {1})

    @grid(model=(MLP, Stack), units=(Units.ROOT, Units.NESTED))
    @conforms("wrapper_resuming.keys")
    def test_sharded_optimizer_state_on_a_mesh(self, model: Any, units: Units) -> None:
        drive = self.wrapped(Run(model, {"units": units}, on_a_mesh=True), orig=True)
        drive.train(1)
        module, optimizer = drive.sharded.module, drive.sharded.optimizer
        self.set_type(module, "sharded")
        state = self.api.FullyShardedDataParallel.optim_state_dict(module, optimizer)["state"]
        self.assertEqual({type(entries["exp_avg"]) for entries in state.values()}, {DTensor})

    @grid(habit=("order_differs_by_rank", "no_groups", "given_twice"), orig=(False, True))
    @conforms("wrapper_resuming.types")
    def test_optimizer_state(self, habit: str, orig: bool) -> None:
        fsdp = self.api.FullyShardedDataParallel

        def transfer(source: Any, target: Any) -> None:
            target.module.load_state_dict(source.module.state_dict())
            if habit == "order_differs_by_rank" and self.rank:
                source.optimizer.param_groups[0]["params"].reverse()
            state = fsdp.optim_state_dict(source.module, source.optimizer)
            if habit == "no_groups":
                del state["param_groups"]
            if habit == "given_twice":  # The first call must leave it as it was.
                fsdp.optim_state_dict_to_load(source.module, source.optimizer, state)
            loadable = fsdp.optim_state_dict_to_load(target.module, target.optimizer, state)
            if habit == "no_groups":
                loadable["param_groups"] = target.optimizer.state_dict()["param_groups"]
            target.optimizer.load_state_dict(loadable)

        self.resume("frozen", orig, transfer)
